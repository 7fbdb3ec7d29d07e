"""Writing hack/vllm-requirements.txt."""

import tempfile
from pathlib import Path

from pdserve_dev import commands, virtualenv
from pdserve_dev.pip_settings import PipSettings
from pdserve_dev.vllm import private_build as build

_HEADER = """\
# vLLM for CPU, as a private person builds it, for the tests and the demo alone. `make constraints`
# writes this file, with the version and the hash in hack/pdserve_dev/vllm/private_build.py.
"""

# Text needs none of these, and PyPI's torchvision fails to import beside torch's CPU build.
_LEFT_OUT = ("torchvision", "torchaudio", "torchcodec", "triton", "nixl-cu13")


def update() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # uv keeps the versions that it finds in its output file.
        resolved, overrides = Path(folder, "resolved.txt"), Path(folder, "overrides.txt")
        resolved.write_text(build.LOCK.read_text())
        overrides.write_text("".join(f'{name}; sys_platform == "never"\n' for name in _LEFT_OUT))
        command: commands.Command = [
            *(virtualenv.UV, "pip", "compile", "-", "--python-version", build.PYTHON_VERSION),
            *("--overrides", overrides, "--no-header", "--no-annotate", "--output-file", resolved),
        ]
        pins = commands.output(
            command,
            stdin=f"{build.WHEEL}\nnixl=={build.NIXL_VERSION}\n",
            seconds=600,
            env=build.uv_environment(PipSettings.read()),
        )
    hashed = f"{build.WHEEL} --hash={build.WHEEL_HASH}"
    build.LOCK.write_text(_HEADER + pins.replace(build.WHEEL, hashed))

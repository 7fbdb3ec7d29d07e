"""Writing constraints.txt."""

import re
import tempfile
import tomllib
from pathlib import Path

from pdserve_dev import commands, paths, virtualenv
from pdserve_dev.pip_settings import PipSettings

_HEADER = """\
# The versions that .venv and the images get, for Python 3.11 to 3.13. `make constraints` adds what
# is missing; delete a line first to move that package to its newest release.
"""

# CUDA builds of torch and Paddle pin these packages themselves, to different versions.
_LEFT_TO_CUDA_BUILDS = re.compile(r"(nvidia-[\w-]+|triton|cuda-toolkit)==")


def update() -> None:
    pyproject = tomllib.loads((paths.REPO / "pyproject.toml").read_text())
    with tempfile.TemporaryDirectory() as folder:
        # uv keeps the versions that it finds in its output file.
        resolved = Path(folder, "resolved.txt")
        resolved.write_text(paths.CONSTRAINTS.read_text().replace("torch<=", "torch=="))
        command: commands.Command = [
            *(virtualenv.UV, "pip", "compile", "pyproject.toml", "-", "--python-version", "3.11"),
            *(f"--extra={name}" for name in ("cpu", "nixl", "dev", "bench", "plots")),
            *("--group", "hack", "--no-header", "--no-annotate", "--output-file", resolved),
        ]
        pins = commands.output(
            command,
            stdin="\n".join(pyproject["build-system"]["requires"]),
            seconds=600,
            env=PipSettings.read().uv_environment(),
            cwd=paths.REPO,
        )
    paths.CONSTRAINTS.write_text(_HEADER + portable(pins))


def portable(pins: str) -> str:
    """Loosen one machine's resolution just enough for other machines and for the GPU image."""
    lines = []
    for pin in pins.splitlines():
        if pin.startswith("torch=="):
            version = pin.removeprefix("torch==").partition("+")[0]
            lines += [
                "# A range: this release's CUDA build needs CUDA 13, so only its CPU build fits.",
                f"torch<={version}",
            ]
        elif pin.startswith("paddlepaddle=="):
            lines += [pin, pin.replace("==", "-gpu==")]
        elif not _LEFT_TO_CUDA_BUILDS.match(pin):
            lines.append(pin)
    return "\n".join(lines) + "\n"

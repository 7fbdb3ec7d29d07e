"""The makers' own CPU image, which takes the private build's place where Docker answers."""

import shlex
import shutil
import tempfile
from pathlib import Path

from pdserve_dev import caching, commands, images, paths
from pdserve_dev.progress import step
from pdserve_dev.vllm.private_build import NIXL_VERSION, VERSION

BASE = f"docker.io/vllm/vllm-openai-cpu:v{VERSION}"

# The makers' CPU image may lack NIXL.
_DOCKERFILE = f"""\
FROM {BASE}
RUN --mount=type=secret,id=pip.conf --mount=type=secret,id=ca.crt \\
    python3 -c 'import nixl' || PIP_CONFIG_FILE=/run/secrets/pip.conf \\
    python3 -m pip install --no-deps nixl=={NIXL_VERSION} nixl-cu12=={NIXL_VERSION}
"""

# The image's Python, packages and libraries.
_FOLDERS = ("usr", "opt")


def build() -> None:
    title = f"Building {images.VLLM_TAG} from the makers' image {BASE}"
    with step(title), tempfile.TemporaryDirectory() as context, images.secret_flags() as secrets:
        Path(context, "Dockerfile").write_text(_DOCKERFILE)
        flags = ("--load", *secrets, f"--tag={images.VLLM_TAG}")
        commands.show(["docker", "buildx", "build", *flags, context], seconds=1800)


def install() -> Path:
    """Return a `vllm` command that runs the image's files as an ordinary child process.

    A container will not do, since a sidecar reads its engine's flags from /proc and signals it.
    """
    root = paths.TOOLS / f"vllm-image-{caching.digest(_DOCKERFILE)}"
    caching.once(root.with_suffix(".stamp"), _DOCKERFILE, lambda: _unpack(root))
    return root / "bin/vllm"


def _unpack(root: Path) -> None:
    build()
    shutil.rmtree(root, ignore_errors=True)
    (root / "bin").mkdir(parents=True)
    with step(f"Unpacking it into {root}"), tempfile.TemporaryDirectory(dir=root) as scratch:
        archive = Path(scratch, "image.tar")
        container = commands.output(["docker", "create", images.VLLM_TAG]).strip()
        try:
            commands.output(["docker", "export", f"--output={archive}", container], seconds=900)
        finally:
            commands.output(["docker", "rm", container])
        commands.output(["tar", "-x", "-f", archive, "-C", root, *_FOLDERS], seconds=900)
    # /usr comes last, since it hides this machine's `mount`.
    mounts = [shlex.join(["mount", "--bind", f"{root}/{f}", f"/{f}"]) for f in reversed(_FOLDERS)]
    script = " && ".join([*mounts, 'PATH=/opt/venv/bin:/usr/bin exec vllm "$@"'])
    command = root / "bin/vllm"
    command.write_text(f'#!/bin/sh\nexec unshare --mount sh -c {shlex.quote(script)} vllm "$@"\n')
    command.chmod(0o755)

"""The image that holds each pod's namespaces open, made from busybox since none can be pulled."""

import hashlib
import io
import json
import platform
import tarfile
from collections.abc import Mapping
from pathlib import Path

from pdserve_dev import commands
from pdserve_dev.namespaces import layout, programs

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}

# Unlike a bare sleep, a shell reaps the orphans of a pod that shares its process namespace.
_COMMAND = ["/busybox", "sh", "-c", "trap exit TERM; while :; do /busybox sleep 3600 & wait; done"]


def load() -> None:
    """Import the image. This runs on the node."""
    busybox = next(path for path in programs.APT_ROOT.glob("**/bin/busybox"))
    layer = _tar({"busybox": busybox.read_bytes()})
    config = {
        "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
        "os": "linux",
        "config": {"Cmd": _COMMAND},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [layout.PAUSE_IMAGE], "Layers": ["layer"]}]
    files = {
        "manifest.json": json.dumps(manifest).encode(),
        "config.json": json.dumps(config).encode(),
        "layer": layer,
    }
    archive = Path("/run/pause.tar")
    archive.write_bytes(_tar(files))
    commands.output(["ctr", "--namespace=k8s.io", "images", "import", archive])


def _tar(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()

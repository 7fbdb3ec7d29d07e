"""Building the Dockerfile with no Docker and no image registry."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from pdserve_dev import caching, commands, images, paths
from pdserve_dev.commands import Command
from pdserve_dev.namespaces import oci, programs
from pdserve_dev.progress import step

EXPORTS = paths.BUILD / "exports"

_BASE_IMAGE = "localhost/pdserve/base:dev"
_BASE_SUITE = "bookworm"
_BASE_PACKAGES = "ca-certificates,python3-venv"
_BASE_PATH = "/usr/local/bin:/usr/sbin:/usr/bin"
_POLICY = paths.BUILD / "policy.json"


def build(source: Path, target: str, tag: str) -> None:
    """Leave the image in the OCI layout in EXPORTS.

    buildah takes many seconds to find that every layer is cached, so it does not run at all if
    the image was last built from the same files.
    """

    def work() -> None:
        _prepare()
        with images.secret_flags() as secrets:
            flags = [*secrets, f"--build-arg=BASE_IMAGE={_BASE_IMAGE}", f"--target={target}"]
            _build(source, tag, "--layers", *flags)
        _export(tag)

    inputs = (_BASE_SUITE, _BASE_PACKAGES, target, images.source_digest(source))
    caching.once(paths.BUILD / f"{caching.digest(tag)}.stamp", inputs, work)


def pack(folder: Path, identity: str, tag: str, entry_point: list[str]) -> None:
    """Leave in EXPORTS the base image with `folder` at /opt/engine, and its bin first on PATH.

    The layer is written here, since buildah would copy its gigabytes three times.
    """

    def work() -> None:
        _prepare()
        _export(_BASE_IMAGE)
        layer = paths.BUILD / "layer.tar"
        owners = ("--owner=0", "--group=0", "--numeric-owner", "--mode=a+rX")
        place = r"--transform=s,^\.,opt/engine,S"
        commands.output(["tar", "-c", "-f", layer, *owners, place, "-C", folder, "."], seconds=900)
        settings = {"Env": [f"PATH=/opt/engine/bin:{_BASE_PATH}"], "Entrypoint": entry_point}
        oci.add_layer(EXPORTS, _BASE_IMAGE, tag, layer, settings)

    inputs = (_BASE_SUITE, _BASE_PACKAGES, identity, entry_point)
    caching.once(paths.BUILD / f"{caching.digest(tag)}.stamp", inputs, work)


def _prepare() -> None:
    """Make the base image: Debian with Python, in place of the Dockerfile's default."""
    _run("rm", "--all")  # the working containers of an interrupted build
    _POLICY.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
    caching.once(paths.BUILD / "base.stamp", (_BASE_SUITE, _BASE_PACKAGES), _make_base_image)


def _export(tag: str) -> None:
    """Write an image to the OCI layout in EXPORTS.

    buildah compresses each layer on every push to a layout, unless it finds that layer there
    uncompressed. So the large layers, all but the last, are put there once in that form.
    """
    details = json.loads(_run("inspect", "--type=image", tag))
    large_layers = details["OCIv1"]["rootfs"]["diff_ids"][:-1]
    blobs = [EXPORTS / oci.blob_name(digest) for digest in large_layers]
    push = ("push", "--quiet", f"--signature-policy={_POLICY}")
    if missing := {blob for blob in blobs if not blob.exists()}:
        with tempfile.TemporaryDirectory(dir=paths.BUILD) as folder:
            _run(*push, "--disable-compression", tag, f"dir:{folder}")
            for blob in missing:
                blob.parent.mkdir(parents=True, exist_ok=True)
                Path(folder, blob.name).rename(blob)
    _run(*push, tag, f"oci:{EXPORTS}:{tag}")


def _make_base_image() -> None:
    context = paths.BUILD / "base"
    root = context / "root"
    shutil.rmtree(context, ignore_errors=True)
    context.mkdir()
    share = programs.APT_ROOT / "usr/share"
    keyring = share / "keyrings/debian-archive-keyring.gpg"
    mirror = os.environ.get("PDSERVE_DEBIAN_MIRROR", "").split()  # else debootstrap's own
    debootstrap: Command = [
        *("debootstrap", "--variant=minbase", f"--include={_BASE_PACKAGES}"),
        *(f"--keyring={keyring}", _BASE_SUITE, str(root), *mirror),
    ]
    with step(f"Making a Debian {_BASE_SUITE} base image with debootstrap (about a minute, once)"):
        environment = programs.environment() | {"DEBOOTSTRAP_DIR": str(share / "debootstrap")}
        commands.output(_contained(debootstrap), seconds=1800, env=environment)
        for unwanted in ("var/cache/apt", "var/lib/apt/lists", "dev"):
            shutil.rmtree(root / unwanted)
            (root / unwanted).mkdir()
        (context / "Dockerfile").write_text(f"FROM scratch\nCOPY root /\nENV PATH={_BASE_PATH}\n")
        _build(context, _BASE_IMAGE)
        shutil.rmtree(context)


def _build(context: Path, tag: str, *flags: str) -> None:
    _run(
        *("build", "--isolation=chroot", "--pull-never", f"--signature-policy={_POLICY}"),
        *(*flags, f"--tag={tag}", str(context)),
    )


def _run(*arguments: str | Path) -> str:
    storage = (f"--root={paths.BUILD}/storage", f"--runroot={paths.BUILD}/run")
    command = _contained(["buildah", *storage, "--storage-driver=overlay", *arguments])
    return commands.output(command, seconds=1800, env=programs.environment())


def _contained(command: Command) -> Command:
    """Whatever `command` mounts or starts ends with it, however it ends."""
    return ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child", *command]

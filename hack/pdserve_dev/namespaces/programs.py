"""The servers and build tools. All live in the cache; nothing is installed on the system."""

import os
import re
import shutil
import tempfile
from pathlib import Path

from pdserve_dev import caching, commands, conda, paths, versions
from pdserve_dev.progress import step

_CONDA_SPECS = ("etcd=3.4.16", "coredns=1.8.4", "openssl=3")
_APT_PACKAGES = (
    *("containerd", "runc", "containernetworking-plugins", "nftables", "iproute2"),
    *("busybox-static", "buildah", "debootstrap", "debian-archive-keyring", "wget", "patchelf"),
)
_BIN_FOLDERS = ("usr/bin", "usr/sbin", "bin", "sbin")

APT_ROOT = paths.TOOLS / f"apt-{caching.digest(_APT_PACKAGES)}"


def install() -> None:
    _servers()
    system = Path("/etc/os-release").read_text()
    caching.once(APT_ROOT.with_suffix(".stamp"), system, _unpack_apt_packages)


def environment() -> dict[str, str]:
    ours = [_servers(), *(APT_ROOT / folder for folder in _BIN_FOLDERS), paths.VENV_BIN]
    search_path = [*map(str, ours), *os.get_exec_path(), "/usr/sbin", "/sbin"]
    return {**os.environ, "PATH": os.pathsep.join(search_path)}


def new_packages(simulation: str) -> list[str]:
    """The packages that `apt-get --simulate install` would add, without those it would upgrade."""
    return re.findall(r"^Inst (\S+) \(", simulation, re.MULTILINE)


def _servers() -> Path:
    release = versions.wanted().conda_release
    kubernetes = (f"kubernetes-server={release}", f"kubernetes-node={release}")
    return conda.install("servers", (*kubernetes, *_CONDA_SPECS))


def _unpack_apt_packages() -> None:
    """Unpack the apt packages into the cache, and do not install them.

    Installing would start containerd as a service, evict Docker's containerd, and upgrade whatever
    buildah's dependencies ask for (on Debian 12, login and passwd).
    """
    title = f"Unpacking apt packages into {APT_ROOT}: {', '.join(_APT_PACKAGES)}"
    with step(title), tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "lists/partial").mkdir(parents=True)
        apt = [
            *("apt-get", "--quiet", f"-oDir::State::Lists={scratch}/lists"),
            *(f"-oDir::Cache={scratch}", "-oAPT::Sandbox::User=root"),
        ]
        commands.output([*apt, "update"], seconds=600)
        simulation = commands.output(
            [*apt, "--simulate", "--no-install-recommends", "install", *_APT_PACKAGES],
            env={**os.environ, "LC_ALL": "C"},
        )
        packages = sorted({*_APT_PACKAGES, *new_packages(simulation)})
        commands.output([*apt, "download", *packages], seconds=900, cwd=Path(scratch))
        shutil.rmtree(APT_ROOT, ignore_errors=True)
        for archive in Path(scratch).glob("*.deb"):
            commands.output(["dpkg-deb", "--extract", archive, APT_ROOT])
        _point_at_unpacked_libraries("buildah", "nft", "ip", "runc", "wget")


def _point_at_unpacked_libraries(*names: str) -> None:
    # LD_LIBRARY_PATH will not do: buildah runs itself again with an empty environment.
    folders = [*APT_ROOT.glob("usr/lib/*-linux-gnu"), *APT_ROOT.glob("lib/*-linux-gnu")]
    rpath = os.pathsep.join(map(str, folders))
    for name in names:
        program = next(p for f in _BIN_FOLDERS if (p := APT_ROOT / f / name).is_file())
        patchelf = APT_ROOT / "usr/bin/patchelf"
        commands.output([patchelf, "--force-rpath", "--set-rpath", rpath, program])

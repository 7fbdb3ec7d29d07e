"""Starting, entering and stopping the node, from outside it."""

import os
import platform
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pdserve_dev import caching, commands, images, paths, versions
from pdserve_dev.cluster import Cluster
from pdserve_dev.commands import Command
from pdserve_dev.errors import ToolError, uninterrupted
from pdserve_dev.namespaces import buildah, certificates, cgroups, layout, oci, programs
from pdserve_dev.progress import step, wait_for
from pdserve_dev.vllm import private_build

# The last argument tells this cluster's process 1 from another user's.
_INIT_ARGUMENTS = ["-m", "pdserve_dev.namespaces.init", str(paths.STATE)]


class NamespaceCluster(Cluster):
    backend = "namespaces"

    @staticmethod
    def obstacle() -> str | None:
        if sys.platform != "linux" or os.geteuid() != 0:
            return "needs root on Linux"
        if platform.machine() != "x86_64":
            return f"needs x86_64 (Paddle has no wheel for {platform.machine()})"
        if shutil.which("apt-get") is None:
            return "needs apt"
        if not commands.succeeds(["unshare", "--net", "--mount", "--pid", "--fork", "true"]):
            return "needs the right to create namespaces (`unshare --net true` fails)"
        if not Path("/proc/sys/net/bridge").exists():
            return "needs the kernel's br_netfilter module (`modprobe br_netfilter` loads it)"
        if any(paths.CACHE.is_relative_to(folder) for folder in ("/run", "/var/lib", "/var/log")):
            return f"hides {paths.CACHE} under its own mounts (set XDG_CACHE_HOME elsewhere)"
        return None

    def load_images(self, source: Path, tags: Mapping[str, str]) -> dict[str, str]:
        with caching.locked(paths.BUILD / "lock"):
            for target, tag in tags.items():
                with step(f"Building and loading {tag} (minutes if its dependencies are new)"):
                    buildah.build(source, target, tag)
                    self._import(tag)
            oci.remove_unused_blobs(buildah.EXPORTS)
            return {target: oci.image_id(buildah.EXPORTS, tag) for target, tag in tags.items()}

    def load_vllm_image(self) -> None:
        folder, tag = private_build.install(), images.VLLM_TAG
        with caching.locked(paths.BUILD / "lock"), step(f"Building and loading {tag} (3 GB)"):
            buildah.pack(folder, private_build.identity(), tag, ["vllm", "serve"])
            self._import(tag)

    def on_node_network(self, command: Command) -> Command:
        return _enter(["--net"], command)

    def on_api_network(self, command: Command) -> Command:
        return self.on_node_network(command)

    def _import(self, tag: str) -> None:
        archive = paths.STATE / "image.tar"
        present = set(_ctr("content", "list", "--quiet").split())
        try:
            oci.write_archive(buildah.EXPORTS, tag, archive, without=present)
            _ctr("images", "import", archive)
        finally:
            archive.unlink(missing_ok=True)

    def _start(self) -> None:
        programs.install()
        with step(f"Starting Kubernetes in private namespaces; logs go to {paths.LOGS}"):
            shutil.rmtree(paths.LOGS, ignore_errors=True)
            paths.LOGS.mkdir()
            layout.VAR_LIB.mkdir()
            certificates.issue_all()
            self._launch_init()
            wait_for("the node to boot", self._has_booted, seconds=600, every=0.1)

    def _launch_init(self) -> None:
        # The cluster outlives the user's shell, so it inherits no proxy settings or credentials.
        environment = {
            "PATH": programs.environment()["PATH"],
            "PYTHONPATH": str(paths.HACK),
            "XDG_CACHE_HOME": str(paths.CACHE.parent),
            "KUBECONFIG": str(paths.KUBECONFIG),
            "HOME": str(paths.STATE),
            versions.VARIABLE: versions.wanted().minor,
        }
        # The launcher ends once it has recorded the id of process 1, which `_stop` needs.
        with uninterrupted(), layout.INIT_LOG.open("w") as log:
            subprocess.run(
                [*cgroups.delegation_prefix(), sys.executable, *_INIT_ARGUMENTS],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                cwd=paths.STATE,
                start_new_session=True,
                timeout=60,
            )

    def _has_booted(self) -> bool:
        if not self._is_alive():
            raise ToolError(f"the node did not boot: {layout.INIT_LOG.read_text().strip()}")
        return layout.BOOTED_FILE.exists()

    def _is_alive(self) -> bool:
        return _init_pid() is not None

    def _stop(self) -> None:
        if pid := _init_pid():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        cgroups.remove()  # returns once every process has ended


def _init_pid() -> int | None:
    """The id of the node's process 1, or None if it has ended, even if its id was reused."""
    try:
        pid = int(layout.PID_FILE.read_text())
        arguments = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
    except (OSError, ValueError):
        return None
    return pid if arguments[1:-1] == _INIT_ARGUMENTS else None


def _enter(namespaces: list[str], command: Command) -> Command:
    pid = _init_pid()
    if pid is None:
        raise ToolError(f"the cluster has stopped; see {paths.LOGS}")
    return ["nsenter", f"--target={pid}", *namespaces, "--", *command]


def _ctr(*arguments: str | Path) -> str:
    command = _enter(["--net", "--mount", "--pid"], ["ctr", "--namespace=k8s.io", *arguments])
    return commands.output(command, seconds=600, env=programs.environment())

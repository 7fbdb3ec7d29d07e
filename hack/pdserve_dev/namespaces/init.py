"""The node's process 1. When it ends, the kernel ends every process of the cluster."""

import os
import subprocess
import sys
import time

from pdserve_dev import commands, paths
from pdserve_dev.errors import ToolError
from pdserve_dev.namespaces import daemons, isolation, layout, pause
from pdserve_dev.progress import say, wait_for

_BOOT_STEP_SECONDS = 120


class _Node:
    def __init__(self) -> None:
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}

    def boot(self) -> None:
        self._spawn(daemons.etcd(), daemons.api_server(), daemons.containerd())
        self._await("containerd", "ctr", "version")
        pause.load()
        self._await("the API server", "kubectl", "get", "--raw=/readyz")
        self._spawn(daemons.controller_manager(), daemons.scheduler())
        self._spawn(daemons.kubelet(), daemons.proxy(), daemons.dns())
        node = f"node/{layout.NODE_NAME}"
        self._await("the node to be Ready", "kubectl", "wait", node, "--for=condition=Ready")
        untainted = "--output=go-template={{if not .spec.taints}}untainted{{end}}"
        self._await("the node to admit pods", "kubectl", "get", node, untainted, says="untainted")
        defaults = ("serviceaccount/default", "configmap/kube-root-ca.crt")
        self._await("the default service account", "kubectl", "get", *defaults)
        rules = ("nft", "list", "table", "ip", "kube-proxy")
        self._await("kube-proxy's rules", *rules, says=layout.API_SERVICE_IP)

    def reap_forever(self) -> None:
        names = {process.pid: name for name, process in self._daemons.items()}
        while True:
            pid, status = os.wait()
            if pid in names:
                now = time.strftime("%X")
                name = names.pop(pid)
                say(f"{now} {name} exited with {os.waitstatus_to_exitcode(status)}")
                if name == "kube-apiserver":  # the chaos test kills it, and expects it back
                    time.sleep(1)
                    self._spawn(daemons.api_server())
                    names[self._daemons[name].pid] = name

    def _spawn(self, *command_lines: list[str]) -> None:
        for command in command_lines:
            with (paths.LOGS / f"{command[0]}.log").open("a") as log:
                self._daemons[command[0]] = subprocess.Popen(command, stdout=log, stderr=log)

    def _await(self, what: str, *command: str, says: str = "") -> None:
        def done() -> bool:
            self._check_daemons()
            try:
                return says in commands.output(command, seconds=10)
            except ToolError:
                return False

        wait_for(what, done, seconds=_BOOT_STEP_SECONDS, every=0.3)

    def _check_daemons(self) -> None:
        for name, process in self._daemons.items():
            if process.poll() is not None:
                log = commands.tail((paths.LOGS / f"{name}.log").read_text())
                raise ToolError(f"{name} exited with status {process.returncode}:\n{log}")


def main() -> None:
    isolation.enter_namespaces()
    if pid := os.fork():
        layout.PID_FILE.write_text(str(pid))
        return
    isolation.furnish()
    node = _Node()
    node.boot()
    layout.BOOTED_FILE.touch()
    node.reap_forever()


if __name__ == "__main__":
    try:
        main()
    except ToolError as error:
        sys.exit(str(error))

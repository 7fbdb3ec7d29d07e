import secrets
import subprocess
import sys

from pdserve_runtime.sidecar.processes import find_server


def test_a_server_in_another_network_namespace_is_not_taken_for_ours(tmp_path):
    mark = secrets.token_hex(8)
    server = [sys.executable, "-c", "print(flush=True); input()", mark]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen(
            ["unshare", "--user", "--map-root-user", "--net", *server], **pipes
        ) as theirs,
        subprocess.Popen(server, **pipes) as ours,
    ):
        assert theirs.stdout.readline() and ours.stdout.readline()
        found, words = find_server({mark}, tmp_path / "record", 0)
    assert (found.pid, words) == (ours.pid, server)

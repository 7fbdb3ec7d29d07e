import os
import signal
import subprocess
import sys

from pdserve_dev import paths
from tests.support.waiting import wait_for


def start(folder, *scripts):
    command = [sys.executable, paths.HACK / "side-by-side", *(f"sh -c '{s}'" for s in scripts)]
    return subprocess.Popen(
        command,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        # A script's background job ignores SIGINT, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def test_commands_run_at_once_and_their_output_comes_in_turn(tmp_path):
    first = "echo one; until [ -e flag ]; do sleep 0.05; done; echo two >&2"
    process = start(tmp_path, first, "echo three; touch flag")
    assert process.communicate(timeout=60)[0] == "one\ntwo\nthree\n"
    assert process.returncode == 0


def test_a_failure_is_named_and_stops_no_other_command(tmp_path):
    process = start(tmp_path, "exit 3", "echo done")
    output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (1, "done\n")
    assert errors.endswith("error: `sh -c 'exit 3'` failed; the output is above\n")


def test_an_interrupt_lets_every_command_clean_up(tmp_path):
    script = 'trap "echo cleaned; exit" INT; touch {}; while :; do sleep 0.05; done'
    process = start(tmp_path, script.format("a"), script.format("b"))
    wait_for(lambda: (tmp_path / "a").exists() and (tmp_path / "b").exists(), "both to start")
    os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C does
    assert process.communicate(timeout=60)[0] == "cleaned\ncleaned\n"
    assert process.returncode == 130

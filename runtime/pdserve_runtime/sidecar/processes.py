"""FastDeploy's processes, from those files of /proc that need no right to trace them."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from pdserve_runtime.contract.fastdeploy import FASTDEPLOY_MODULE

_PROC = Path("/proc")
_MESSAGER = "cache_messager.py"


class Process(NamedTuple):
    pid: int
    start_ticks: int  # tells it from a later process with the same pid

    @property
    def alive(self) -> bool:
        return _process(self.pid) == self

    @property
    def start_time(self) -> float:
        boot = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        return boot + self.start_ticks / os.sysconf("SC_CLK_TCK")

    @property
    def uid(self) -> int | None:
        with suppress(OSError):
            status = (_PROC / str(self.pid) / "status").read_bytes()
            return int(status.partition(b"\nUid:")[2].split()[0])
        return None

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if self.alive:
                os.kill(self.pid, signal.SIGKILL)


def ticks_now() -> int:
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def find_server(queue_port: int, record: Path, since_ticks: int) -> Process | None:
    """`record` is for a restarted supervisor: by then gunicorn may have renamed the process.

    A process from before `since_ticks` is a fork that the last run left behind.
    """
    with suppress(OSError, ValueError, TypeError):
        if (recorded := Process(*map(int, record.read_text().split()))).alive:
            return recorded
    marks = {FASTDEPLOY_MODULE, f"--engine-worker-queue-port={queue_port}"}
    forks = [
        process
        for process, words in _command_lines()
        if marks <= set(words) and process.start_ticks >= since_ticks
    ]
    server = min(forks, key=lambda process: (process.start_ticks, process.pid), default=None)
    if server:
        record.write_text(f"{server.pid} {server.start_ticks}")
    return server


def find_messagers(queue_port: int, server: Process) -> dict[int, Process]:
    """By rank. The shell that starts one has the same text, but all in one word."""
    found: dict[int, Process] = {}
    for process, words in _command_lines():
        flags = dict(pairwise(words))
        if (
            any(word.rpartition("/")[2] == _MESSAGER for word in words)
            and flags.get("--engine_worker_queue_port") == str(queue_port)
            and flags.get("--rank", "").isdecimal()
            and process.start_ticks >= server.start_ticks
        ):
            found.setdefault(int(flags["--rank"]), process)
    return found


def _command_lines() -> Iterator[tuple[Process, list[str]]]:
    for pid in sorted(int(entry.name) for entry in _PROC.glob("[0-9]*")):
        with suppress(OSError):
            if process := _process(pid):
                text = (_PROC / str(pid) / "cmdline").read_text(errors="replace")
                yield process, text.split("\0")


def _process(pid: int) -> Process | None:
    try:
        fields = (_PROC / str(pid) / "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] in (b"Z", b"X") else Process(pid, int(fields[19]))

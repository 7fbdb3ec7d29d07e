"""A container's first process ignores SIGTERM until it has a handler, and the kubelet sends one.

A pod that is deleted while it starts would miss it, and hold its GPU for the whole grace period.
Run as a program, this is the preStop hook that waits for the handler.
"""

import importlib
import os
import signal
import sys
import time
from pathlib import Path

_HANDLER_SECONDS = 10


def exit_on_signals() -> None:
    """Exits at once on a signal. Imports can swallow a SystemExit, so the handler raises none."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))


def run(module: str) -> None:
    exit_on_signals()
    importlib.import_module(module).main()


def _catches_sigterm() -> bool:
    status = Path("/proc/1/status").read_bytes()
    caught = int(status.partition(b"\nSigCgt:")[2].split()[0], 16)
    return bool(caught >> (signal.SIGTERM - 1) & 1)


def _wait_for_handler() -> None:
    deadline = time.monotonic() + _HANDLER_SECONDS
    while not _catches_sigterm():
        if time.monotonic() > deadline:
            sys.exit(f"process 1 still ignores SIGTERM after {_HANDLER_SECONDS} s")
        time.sleep(0.02)


if __name__ == "__main__":
    _wait_for_handler()

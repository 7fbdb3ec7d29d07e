"""Starts a container's first process."""

import importlib
import signal
import sys


def run(module: str) -> None:
    # PID 1 ignores a signal that has no handler, and the imports take a second.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    importlib.import_module(module).main()

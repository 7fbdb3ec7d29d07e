"""Runs inside a pod: signals the one process that was started as `python -m MODULE`."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path


def processes_of(module):
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"\0-m\0{module}\0" in (folder / "cmdline").read_text():
                yield int(folder.name)


if __name__ == "__main__":
    module, signal_name, delay, linger = sys.argv[1:]
    (pid,) = processes_of(module)
    time.sleep(float(delay))
    print(time.time(), flush=True)
    os.kill(pid, signal.Signals[signal_name])
    time.sleep(float(linger))  # ending a `kubectl exec` takes CPU, which would skew a benchmark

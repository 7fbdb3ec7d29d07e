"""Lets a test hold an engine's start, or fault one of its steps, through files in a folder."""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

_HEALTHY_TOKENS = 2  # so that a client has part of its answer before the fault


def install(folder):
    hold, fault = Path(folder, "hold"), Path(folder, "fault")
    while hold.exists():
        time.sleep(0.05)

    from pdserve_runtime.builtin.engine.scheduler import Scheduler

    schedule = Scheduler.schedule

    def fault_then_schedule(self):
        if any(sequence.generated >= _HEALTHY_TOKENS for sequence in self.running):
            with suppress(FileNotFoundError):
                kind = fault.read_text()
                fault.unlink()  # a fault happens once, also where engines share the folder
                _make(kind)
        return schedule(self)

    Scheduler.schedule = fault_then_schedule


def _make(kind):
    if kind == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif kind == "deadlock":
        threading.Event().wait()
    else:
        end = time.monotonic() + float(kind)
        while time.monotonic() < end:
            pass

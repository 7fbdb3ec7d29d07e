"""Tells a frozen child from one in a long step. Neither answers, but only one of them computes."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from pdserve_runtime.options import Options

_LOOKS = 10  # counted and not timed, so that a pause of the whole pod blames no child
_IDLE_TICKS = 1  # what a stuck process's other threads may use between two looks


class Watchdog:
    def __init__(self, pid: int, ping: Callable[[], None], options: Options) -> None:
        self._stat, self._ping, self._options = Path(f"/proc/{pid}/stat"), ping, options
        self._answered = self._started = False

    def answered(self) -> None:
        self._answered = self._started = True

    async def verdict(self) -> str:
        """Returns only if the child must be killed, and says why."""
        pause = self._options.frozen_seconds / _LOOKS
        still = silent = ticks_before = 0
        self._ping()
        while still < _LOOKS:
            await asyncio.sleep(pause)
            state, ticks = self._look()
            # While it starts it may wait for a disk or a peer, and has a deadline of its own.
            waiting = self._started and state != "R" and ticks - ticks_before <= _IDLE_TICKS
            still = still + 1 if state == "T" or waiting else 0
            silent += self._started
            ticks_before = ticks
            if self._answered:
                self._answered, still, silent = False, 0, 0
                self._ping()
            if silent * pause > self._options.step_seconds:
                return f"computed for {self._options.step_seconds:g} s with no answer"
        return f"was frozen for {self._options.frozen_seconds:g} s"

    def _look(self) -> tuple[str, int]:
        """The main thread's state, and the CPU time of all threads."""
        try:
            fields = self._stat.read_text().rpartition(")")[2].split()
        except OSError:
            return "R", 0  # no evidence against it
        return fields[0], int(fields[11]) + int(fields[12])

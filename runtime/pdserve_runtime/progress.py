"""Tells how far a long job is. Each report becomes a write to the API server, so they are few."""

import math
import time
from collections.abc import Callable

_EVERY_SECONDS = 3

Report = Callable[[str], object]


def throttled(report: Report) -> Report:
    last = -math.inf

    def sometimes(words: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _EVERY_SECONDS:
            last = time.monotonic()
            report(words)

    return sometimes

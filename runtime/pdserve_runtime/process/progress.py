"""Reports a long job's progress rarely, since each report becomes a write to the API server."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_EVERY_SECONDS = 3

OnProgress = Callable[[str], object]


def throttled(report: OnProgress) -> OnProgress:
    last = -math.inf

    def sometimes(words: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _EVERY_SECONDS:
            last = time.monotonic()
            report(words)

    return sometimes


@contextmanager
def watched(describe: Callable[[], str], report: OnProgress) -> Iterator[None]:
    """Reports from a timer thread, so that a job that has stalled still shows where it stands."""
    ended = threading.Event()

    def watch() -> None:
        told = ""
        while not ended.wait(_EVERY_SECONDS):
            if (words := describe()) != told:
                report(words)
                told = words

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()  # a late report would hide the stage that follows

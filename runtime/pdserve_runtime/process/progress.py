"""Reports a long job's progress rarely, since each report becomes a write to the API server."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

REPORT_SECONDS = 3

OnProgress = Callable[[str], object]


@contextmanager
def watched(describe: Callable[[], str], report: OnProgress) -> Iterator[None]:
    """Reports from a timer thread, so that a job that has stalled still shows where it stands."""
    ended = threading.Event()

    def watch() -> None:
        told = ""
        while not ended.wait(REPORT_SECONDS):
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

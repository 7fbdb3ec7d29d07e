"""Saying what is going on, and waiting with a deadline."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pdserve_dev.errors import ToolError

_NOTE_EVERY_SECONDS = 20


def say(message: str) -> None:
    # Standard output belongs to the command that `hack/cluster run` runs.
    print(f"==> {message}", file=sys.stderr, flush=True)


@contextmanager
def step(title: str) -> Iterator[None]:
    say(title)
    start = time.monotonic()
    ended = threading.Event()

    def note(state: str) -> None:
        print(f"    {state} {time.monotonic() - start:.1f} s", file=sys.stderr, flush=True)

    def keep_noting() -> None:
        while not ended.wait(_NOTE_EVERY_SECONDS):
            note("still going after")

    threading.Thread(target=keep_noting, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
    note("done in")


def wait_for(what: str, done: Callable[[], object], *, seconds: float, every: float = 0.2) -> None:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            raise ToolError(f"waited {seconds:g} s for {what}")
        time.sleep(every)

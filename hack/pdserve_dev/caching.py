"""Doing work once, and one process at a time."""

import fcntl
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pdserve_dev.progress import say, wait_for

_LOCK_SECONDS = 1800


def digest(*inputs: object) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def once(stamp: Path, inputs: object, work: Callable[[], None]) -> None:
    """Do `work` unless it has already run to its end with these inputs."""
    wanted = digest(inputs)

    def done() -> bool:
        return stamp.exists() and stamp.read_text() == wanted

    if done():
        return
    with locked(stamp.with_name(f"{stamp.name}.lock")):
        if not done():
            stamp.unlink(missing_ok=True)
            work()
            stamp.write_text(wanted)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock that the kernel releases with its holder, so that it cannot go stale."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:

        def acquire() -> bool:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True

        if not acquire():
            what = f"another command to release {path}"
            say(f"Waiting for {what}")
            wait_for(what, acquire, seconds=_LOCK_SECONDS)
        yield

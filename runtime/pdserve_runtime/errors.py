"""The failure that ends a pod."""

from collections.abc import Iterator
from contextlib import contextmanager

from pdserve_runtime.contract import Failure


class FatalError(Exception):
    """A failure that no retry in this container would mend. The resource's status shows it."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(f"{reason}: {message}")
        self.failure = Failure(reason=reason, message=message)


@contextmanager
def ungrouped() -> Iterator[None]:
    """Raises the first error of nested task groups by itself, instead of an exception group."""
    try:
        yield
    except BaseExceptionGroup as group:
        first: BaseException = group
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__

"""Bounds the sequences that a pod holds, so that overload is a quick 429 and not a long queue."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pdserve_runtime.server.errors import overloaded


class Admission:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held = 0

    @contextmanager
    def place(self, *, promised: bool) -> Iterator[Callable[[int], None]]:
        """Room for one sequence, and a way to ask for more once the request has been read.

        A `promised` request is one whose client already has part of its answer.
        """
        mine = 0

        def resize(sequences: int) -> None:
            nonlocal mine
            others = self._held - mine
            if others and not promised and others + sequences > self._capacity:
                raise overloaded(f"this pod holds {others} of at most {self._capacity} sequences")
            mine, self._held = sequences, others + sequences

        try:
            resize(1)
            yield resize
        finally:
            self._held -= mine

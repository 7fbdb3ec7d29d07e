"""Bounds the sequences that a pod takes, and the output that it holds for slow clients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pdserve_runtime.web.errors import HttpError, overloaded

_SMALL_SHARE = 256  # a request that holds under 1/256 of the budget is never refused
_ADVICE = "stream it and read promptly, or ask for fewer logprobs"


class Admission:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held = 0

    @contextmanager
    def place(self, *, promised: bool) -> Iterator[Callable[[int], None]]:
        """Reserves room for one sequence, and yields a function that changes that number.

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


class Backlog:
    def __init__(self, budget: int) -> None:
        self._budget, self._total = budget, 0

    @contextmanager
    def account(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that adds bytes to one request's share, or takes them off."""
        mine = 0

        def change(count: int) -> None:
            nonlocal mine
            if count > 0 and self._total + count > self._budget:
                if mine > self._budget // 2:
                    raise HttpError(400, f"too much of the answer is unsent; {_ADVICE}")
                if mine > self._budget // _SMALL_SHARE:
                    raise overloaded(f"this pod holds too many unsent answers; {_ADVICE}")
            mine += count
            self._total += count

        try:
            yield change
        finally:
            self._total -= mine

"""Bounds the output that a pod holds for its clients. The engine never waits for a reader."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pdserve_runtime.server.errors import ApiError, overloaded

_SMALL_SHARE = 256  # a request that holds under 1/256 of the budget is never the one to blame
_ADVICE = "stream it and read promptly, or ask for fewer logprobs"


class Backlog:
    def __init__(self, budget: int) -> None:
        self._budget, self._total = budget, 0

    @contextmanager
    def account(self) -> Iterator[Callable[[int], None]]:
        """A way to add bytes to one request's share, or to take them off."""
        mine = 0

        def change(count: int) -> None:
            nonlocal mine
            if count > 0 and self._total + count > self._budget:
                if mine > self._budget // 2:
                    raise ApiError(400, f"too much of the answer is unsent; {_ADVICE}")
                if mine > self._budget // _SMALL_SHARE:
                    raise overloaded(f"this pod holds too many unsent answers; {_ADVICE}")
            mine += count
            self._total += count

        try:
            yield change
        finally:
            self._total -= mine

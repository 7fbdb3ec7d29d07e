"""Which pods one request may still try, after those that failed it."""

import math

from pdserve_runtime.router.legs import BusyError, LegError, LostError, UnfitError
from pdserve_runtime.router.pods import Pod, able_decodes
from pdserve_runtime.web.errors import HttpError

MAX_LOSSES = 3  # the request itself may be what brings its pods down
WAIT_SECONDS = 20  # for a decode pod to take over: time for a small engine to restart
REST_SECONDS = 0.5  # before a pod is tried again, by when its status shows if it is down


class Retries:
    def __init__(self) -> None:
        self.deadline: float | None = None  # of the wait for a decode pod, once one has failed
        self._last_loss: HttpError | None = None
        self._again_at: dict[Pod, float] = {}
        self._losses = 0

    def prefill_failed(self, pod: Pod, failure: LegError) -> None:
        self._again_at[pod] = math.inf
        self._count(failure)

    def decode_failed(self, pod: Pod, failure: LegError, now: float) -> None:
        if isinstance(failure, BusyError):
            self._again_at[pod], self._last_loss = math.inf, failure.error
            return
        self._again_at[pod] = math.inf if isinstance(failure, UnfitError) else now + REST_SECONDS
        if self.deadline is None or isinstance(failure, LostError):
            self.deadline = now + WAIT_SECONDS
        self._count(failure)

    def pair_failed(self, pair: tuple[Pod, Pod], pods: list[Pod], failure: LegError) -> None:
        """Either may be at fault, so each is passed over if `pods` has another like it."""
        likes = {(pod.role, pod.identity) for pod in pods if pod not in pair}
        spared = [pod for pod in pair if pod.serving and (pod.role, pod.identity) in likes]
        self._again_at |= dict.fromkeys(spared or pair, math.inf)
        self._count(failure)

    def allowed(self, pods: list[Pod], now: float) -> list[Pod]:
        """A decode pod gets a second try only if there is no other."""
        untried = [pod for pod in pods if pod not in self._again_at]
        if able_decodes(untried) or now >= (self.deadline or 0):
            return untried
        return [pod for pod in pods if self._again_at.get(pod, now) <= now]

    def why_no_route(self, allowed: list[Pod]) -> HttpError:
        lacking = "prefill" if any(pod.role == "decode" for pod in allowed) else "decode"
        return self._last_loss or HttpError(503, f"no {lacking} pod is ready")

    def _count(self, failure: LegError) -> None:
        if isinstance(failure, BusyError | LostError):
            self._last_loss = failure.error
        if isinstance(failure, LostError):
            self._losses += 1
            if self._losses == MAX_LOSSES:
                raise failure.error

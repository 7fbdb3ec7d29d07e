"""Decides which pods one request tries, and what follows each failure. It counts each decision."""

import logging
import math
import time
from collections import Counter
from dataclasses import replace
from functools import partial

from aiohttp import web

from pdserve_runtime.router.drain import Cutoff
from pdserve_runtime.router.hold import Hold
from pdserve_runtime.router.legs import (
    BusyError,
    LegError,
    LostError,
    PodKeyError,
    RefusedError,
    SlowReaderError,
    UnfitError,
)
from pdserve_runtime.router.pairing import Route, choose_prefill, choose_route
from pdserve_runtime.router.pods import Pod, Pods, able_decodes
from pdserve_runtime.router.request import Dispatch, RoutedRequest
from pdserve_runtime.router.split import Assignment
from pdserve_runtime.web.errors import HttpError, overloaded
from pdserve_runtime.web.resume import STREAM_LOST
from pdserve_runtime.web.tracing import GENERATING_ROUTES

MAX_LOSSES = 3  # a request stops after this many, since it may be what brings its pods down
WAIT_SECONDS = 20  # how long to wait for another decode pod: enough for a small engine to restart
REST_SECONDS = 0.5  # the pause before a pod is tried again, in which its status can show it down

log = logging.getLogger(__name__)


class Retries:
    def __init__(
        self,
        request: RoutedRequest,
        pods: Pods,
        counters: Counter[str],
        assignment: Assignment,
        *,
        hand_off: bool,
        sequences: int,
    ) -> None:
        self._request, self._reply = request, request.reply
        self._hand_off, self._sequences = hand_off, sequences
        self._pods, self._counters, self._assignment = pods, counters, assignment
        self._deadline: float | None = None  # when to stop waiting, once a decode pod has failed
        self._again_at: dict[Pod, float] = {}
        self._fingerprint = self._revision = ""  # of the decode pod that last accepted the request
        self._prefill_retry_due = False
        self._last_loss: HttpError | None = None
        self._losses = 0

    async def run(
        self, dispatches: dict[str, Dispatch], cutoff: Cutoff, hold: Hold | None
    ) -> web.StreamResponse:
        """Tries routes until the client has an answer or an error."""
        try:
            try:
                async with cutoff.applies():
                    if hold:
                        return await hold.carry(self._request, partial(self._afresh, dispatches))
                    return await self._try_routes(dispatches)
            finally:
                self._request.place.give_up()
                for dispatch in dispatches.values():
                    dispatch.close()
        except HttpError as error:
            if error.status == 429 and not self._reply.begun:
                self._counters["rejections"] += 1
            else:
                self._count("failures", f"failed: {error.for_log}")
            return await self._reply.fail(error)

    async def _afresh(self, dispatches: dict[str, Dispatch]) -> web.StreamResponse:
        """A held request may try again the pods that were full."""
        self._again_at, self._deadline, self._last_loss = {}, None, None
        try:
            return await self._try_routes(dispatches)
        finally:
            self._request.place.give_up()
            for dispatch in dispatches.values():
                dispatch.close()

    async def _try_routes(self, dispatches: dict[str, Dispatch]) -> web.StreamResponse:
        route = None
        while True:
            route = route or await self._next_route(dispatches)
            self._reply.comes_from(route.identity.revision)
            try:
                with route.decode.busy(self._sequences):
                    route = await self._in_its_turn(route)
                    dispatch = dispatches[route.abilities.dispatch]
                    return await dispatch.attempt(route, partial(self._accepted, route))
            except LegError as failure:
                if not (route := self._after_failure(route, failure)):
                    self._request.place.give_up()

    async def _in_its_turn(self, route: Route) -> Route:
        """Has no prompt prefilled that the decode pod would refuse, or leave waiting for long."""
        place, is_new = self._request.place, not self._reply.begun
        # A prompt that decode computes takes its turn too, or it would pass those that wait here.
        is_alone = not self._hand_off and self._request.path in GENERATING_ROUTES
        if place.pod or not (
            is_new and (route.prefill or is_alone) and route.decode.may_have_a_queue
        ):
            return route
        self._request.record.facts["decode_pod"] = route.decode.name
        await place.take(route.decode, self._sequences)
        if route.prefill is None:
            return route
        # The prefill pods, and their loads, may have changed during the wait.
        prefill = self._prefill_for(route)
        return replace(route, prefill=prefill or route.prefill)

    async def _next_route(self, dispatches: dict[str, Dispatch]) -> Route:
        pods = self._allowed()
        reusable = filter(None, (one.reusable_route(pods) for one in dispatches.values()))
        route = next(reusable, None) or await self._fresh_route(pods)
        if self._deadline and not self._reply.begun:
            self._count("decode_retries", f"trying decode pod {route.decode.address}")
        if self._prefill_retry_due and route.prefill and not route.abilities.decodes_alone:
            self._prefill_retry_due = False
            self._count("prefill_retries", f"trying prefill pod {route.prefill.address}")
        return route

    async def _fresh_route(self, pods: list[Pod]) -> Route:
        while True:
            # A new request is turned away here, before a prefill pod has worked on it for nothing.
            is_new = not (self._reply.begun or self._deadline or self._prefill_retry_due)
            roomy = [pod for pod in pods if not is_new or self._has_room(pod)]
            roomy = self._assignment.preferred(roomy)
            if route := choose_route(roomy, self._request.hashes, hand_off=self._hand_off):
                if not self._reply.begun:
                    self._assignment.routed(route.decode, among=pods)
                # A recompute is not logged here, since a deployment may have no prefill pods.
                self._counters["recomputes"] += self._hand_off and not route.prefill
                return route
            if able_decodes(pods):
                raise overloaded("every decode pod is full")
            left = (self._deadline or self._pods.gap_ends) - time.monotonic()
            if left <= 0:
                lacking = "prefill" if any(pod.role == "decode" for pod in pods) else "decode"
                raise self._last_loss or HttpError(503, f"no {lacking} pod is ready")
            await self._pods.changed(min(left, REST_SECONDS))
            pods = self._allowed()

    def _prefill_for(self, route: Route) -> Pod | None:
        return choose_prefill(self._allowed(), route.identity, self._request.hashes, route.decode)

    def _has_room(self, pod: Pod) -> bool:
        return pod.role != "decode" or pod.has_room_for(self._sequences)

    def _allowed(self) -> list[Pod]:
        """The pods to choose from. A decode pod gets a second try only if there is no other."""
        if self._reply.begun:
            pods = [pod for pod in self._pods.serving() if pod.abilities.resumes_streams]
            pods = [pod for pod in pods if pod.identity.fingerprint == self._fingerprint]
            pods = [pod for pod in pods if self._again_at.get(pod) != math.inf]
            pods = self._assignment.eligible_to_resume(pods, self._revision)
        else:
            pods = self._pods.serving(self._request.body.get("model"))
            pods = self._assignment.eligible([p for p in pods if p.serves(self._request.path)])
        untried, now = [pod for pod in pods if pod not in self._again_at], time.monotonic()
        if able_decodes(untried) or now >= (self._deadline or 0):
            return untried
        return [pod for pod in pods if self._again_at.get(pod, now) <= now]

    def _accepted(self, route: Route) -> None:
        self._fingerprint, self._revision = route.identity.fingerprint, route.identity.revision
        if self._reply.begun:
            self._count("resumes", f"carried on at {route.decode.address}")

    def _after_failure(self, route: Route, failure: LegError) -> Route | None:
        """Returns the route to try next, or None for a new choice. Raises to end the request."""
        suspects = failure.suspects
        if failure.error.code == STREAM_LOST:
            raise failure.error
        if isinstance(failure, SlowReaderError):
            if not self._request.is_resumable:
                raise failure.error
            log.info("%s; the stream is taken up again from where the client stands", failure)
            self._deadline = time.monotonic() + WAIT_SECONDS
            return None
        if self._reply.begun and isinstance(failure, BusyError):
            failure = RefusedError(failure.error)  # too late for a 429, so the stream waits
        if route.prefill in suspects:
            return self._prefill_failed(route, suspects, failure)
        self._decode_failed(route, failure)
        return None

    def _prefill_failed(self, route: Route, suspects: list[Pod], failure: LegError) -> Route | None:
        _log_loss("prefill", suspects[0], failure)
        # Of two suspects, pass over one that is down, or those that have a replacement, or both.
        others = {(pod.role, pod.identity) for pod in self._allowed() if pod not in suspects}
        replaced = [pod for pod in suspects if pod.serving and (pod.role, pod.identity) in others]
        down = [pod for pod in suspects if not pod.serving]
        self._again_at |= dict.fromkeys(down or replaced or suspects, math.inf)
        self._note_loss(failure)
        if route.decode in suspects or not route.abilities.decodes_alone:
            self._prefill_retry_due = True
            return None
        if prefill := self._prefill_for(route):
            self._count("prefill_retries", f"trying prefill pod {prefill.address}")
        elif isinstance(failure, BusyError):
            raise failure.error  # an overload of prompts must not spill onto the pods that stream
        else:
            self._count("recomputes", f"{route.decode.address} computes the prompt itself")
        return replace(route, prefill=prefill)

    def _decode_failed(self, route: Route, failure: LegError) -> None:
        if not self._reply.is_stream:
            raise HttpError(502, f"{failure} while its answer was being sent")
        if self._reply.begun and not self._request.is_resumable:
            limit = f"the {route.identity.engine} engine cannot carry this stream on"
            raise HttpError(502, f"{failure}; {limit}", code=STREAM_LOST)
        _log_loss("decode", route.decode, failure)
        now, for_good = time.monotonic(), isinstance(failure, BusyError | UnfitError)
        self._again_at[route.decode] = math.inf if for_good else now + REST_SECONDS
        if isinstance(failure, LostError) or not (self._deadline or isinstance(failure, BusyError)):
            self._deadline = now + WAIT_SECONDS
        self._note_loss(failure)

    def _note_loss(self, failure: LegError) -> None:
        if isinstance(failure, BusyError | LostError | PodKeyError):
            self._last_loss = failure.error
        if isinstance(failure, BusyError | LostError):
            self._assignment.let_down()
        if isinstance(failure, LostError):
            self._losses += 1
            if self._losses == MAX_LOSSES:
                raise failure.error

    def _count(self, counter: str, what: str) -> None:
        self._counters[counter] += 1
        log.warning("%s", what)


def _log_loss(role: str, pod: Pod, failure: LegError) -> None:
    if not isinstance(failure, BusyError):  # a full pod is healthy, and a 429 has its own line
        log.warning("lost %s pod %s: %s", role, pod.address, failure)

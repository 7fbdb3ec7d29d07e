"""Carries one request through a prefill and a decode pod, and through others if those fail."""

import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from pdserve_runtime.contract import RouterConfig
from pdserve_runtime.router.dispatch.at_once import PUSH_FIELDS, AtOnceDispatch
from pdserve_runtime.router.dispatch.in_turn import InTurnDispatch, Releases
from pdserve_runtime.router.legs import LegError
from pdserve_runtime.router.pairing import Route, choose_route
from pdserve_runtime.router.pods import Models, Pods, able_decodes
from pdserve_runtime.router.prefixes import has_chars
from pdserve_runtime.router.request import Dispatch, RoutedRequest
from pdserve_runtime.router.retries import REST_SECONDS
from pdserve_runtime.web import resume
from pdserve_runtime.web.bodies import json_body
from pdserve_runtime.web.errors import HttpError, overloaded
from pdserve_runtime.web.handoff import TRANSFER_FIELD

# A client must not choose whom a pod dials, or whose answer it gets.
_INTERNAL_FIELDS = (TRANSFER_FIELD, resume.RESUME_FIELD, *PUSH_FIELDS)


@dataclass(frozen=True)
class Relay:
    """What all requests share."""

    config: RouterConfig
    pods: Pods
    models: Models
    http: aiohttp.ClientSession
    releases: Releases
    counters: Counter[str] = field(default_factory=Counter)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = json_body(request)
        self.models.check(body.get("model"))
        for internal in _INTERNAL_FIELDS:
            body.pop(internal, None)
        routed = RoutedRequest(request, body, self.http, self.counters, self.models.pods_for)
        hand_off = has_chars(body, self.config.min_handoff_chars)
        # One for each engine, since a request that starts afresh in a rollout may meet the other.
        dispatches: dict[str, Dispatch] = {
            "builtin": InTurnDispatch(routed, self.releases, hand_off=hand_off),
            "fastdeploy": AtOnceDispatch(routed),
        }
        try:
            while True:
                saved = filter(None, (one.reusable_route() for one in dispatches.values()))
                route = next(saved, None) or await self._find_route(routed, hand_off)
                answer = await _attempt(routed, dispatches[route.decode.engine], route)
                if answer is not None:
                    return answer
        except HttpError as error:
            if error.status == 429 and not routed.reply.begun:
                self.counters["rejections"] += 1
            else:
                routed.count("failures", f"failed: {error.for_log}")
            return await routed.reply.fail(error)
        finally:
            for dispatch in dispatches.values():
                dispatch.close()

    async def _find_route(self, routed: RoutedRequest, hand_off: bool) -> Route:
        while True:
            pods = routed.allowed()
            # A new request is turned away here, before a prefill pod has worked on it for nothing.
            is_new = not (routed.reply.begun or routed.retries.deadline)
            roomy = [pod for pod in pods if not (is_new and pod.role == "decode" and pod.is_full)]
            if route := choose_route(roomy, routed.hashes, hand_off=hand_off):
                return route
            if able_decodes(pods):
                raise overloaded("every decode pod is full")
            left = (routed.retries.deadline or self.pods.gap_ends) - time.monotonic()
            if left <= 0:
                raise routed.retries.why_no_route(pods)
            await self.pods.changed(min(left, REST_SECONDS))


async def _attempt(
    routed: RoutedRequest, dispatch: Dispatch, route: Route
) -> web.StreamResponse | None:
    if routed.retries.deadline and not routed.reply.begun:
        routed.count("decode_retries", f"trying decode pod {route.decode.address}")
    try:
        with route.decode.busy():
            return await dispatch.attempt(route)
    except LegError as failure:
        routed.log(f"lost decode pod {route.decode.address}: {failure}")
        routed.retries.decode_failed(route.decode, failure, time.monotonic())
        return None

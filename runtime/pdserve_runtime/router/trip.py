"""One client request, and what each engine's way of dispatching it must offer."""

import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol

import aiohttp
from aiohttp import web

from pdserve_runtime import logs
from pdserve_runtime.router.attempts import Attempts
from pdserve_runtime.router.legs import BusyError, Json, RefusedError, post
from pdserve_runtime.router.pairing import Route
from pdserve_runtime.router.pods import Pod
from pdserve_runtime.router.prefixes import prefix_hashes
from pdserve_runtime.router.reply import Reply
from pdserve_runtime.server.refusals import INCARNATION_HEADER
from pdserve_runtime.server.tracing import ID_HEADER

log = logging.getLogger(__name__)


class Dispatch(Protocol):
    """How one engine's pods take one request."""

    def route_in_hand(self) -> Route | None:
        """One that would save work already done."""

    async def attempt(self, route: Route) -> web.StreamResponse | None:
        """None asks for another route. A LegError is the decode pod's."""

    def close(self) -> None: ...


class Trip:
    def __init__(
        self,
        request: web.Request,
        body: Json,
        http: aiohttp.ClientSession,
        counters: Counter[str],
        candidates: Callable[[object], list[Pod]],  # by served name
    ) -> None:
        self.body, self.counters = body, counters
        self._path, self._http, self._candidates = request.path, http, candidates
        self._headers = {ID_HEADER: logs.request_id.get()}
        self.reply = Reply(request, self._headers)
        self.hashes = prefix_hashes(body)
        self.attempts = Attempts()
        self.fingerprint = ""  # of the last decode pod that answered

    def allowed(self) -> list[Pod]:
        if self.reply.begun:
            pods = [p for p in self._candidates(None) if p.identity.fingerprint == self.fingerprint]
        else:
            pods = self._candidates(self.body.get("model"))
        return self.attempts.allowed(pods, time.monotonic())

    @asynccontextmanager
    async def post(
        self, pod: Pod, incarnation: str, body: Json, headers: dict[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        pod.prefixes.add(self.hashes)
        headers = self._headers | {INCARNATION_HEADER: incarnation} | (headers or {})
        try:
            async with post(self._http, pod, self._path, body, headers) as answer:
                yield answer
        except BusyError as busy:
            if self.reply.begun:  # too late for a 429, so this one waits its turn
                raise RefusedError(busy.error) from busy
            raise

    def count(self, counter: str, what: str) -> None:
        self.counters[counter] += 1
        self.log(what)

    def log(self, what: str) -> None:
        log.warning("%s", what)

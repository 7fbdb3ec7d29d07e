"""One client's request and its reply, which outlive the pods that serve them."""

import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Protocol

import aiohttp
from aiohttp import web

from pdserve_runtime.process import logs
from pdserve_runtime.router.legs import BusyError, Json, LostError, RefusedError, post
from pdserve_runtime.router.pairing import Route
from pdserve_runtime.router.pods import Pod
from pdserve_runtime.router.prefixes import prefix_hashes
from pdserve_runtime.router.retries import Retries
from pdserve_runtime.web.errors import INCARNATION_HEADER, HttpError
from pdserve_runtime.web.sse import END_OF_STREAM, EVENT_STREAM, EVENT_STREAM_HEADERS, event
from pdserve_runtime.web.tracing import ID_HEADER

_KEPT = ("Content-Type", "Retry-After")

log = logging.getLogger(__name__)


class Events(Protocol):
    """Reads one engine's streams."""

    complete: bool

    def take(self, data: bytes) -> bytes: ...

    def why_incomplete(self) -> HttpError: ...


class ClientReply:
    def __init__(self, request: web.Request, headers: dict[str, str]) -> None:
        self._request, self._headers = request, headers
        self._stream = web.StreamResponse(headers=EVENT_STREAM_HEADERS | headers)
        self.begun = False  # whether the client has part of an answer

    async def whole(self, answer: aiohttp.ClientResponse) -> web.Response:
        headers = self._headers | {n: answer.headers[n] for n in _KEPT if n in answer.headers}
        return web.Response(status=answer.status, body=await answer.read(), headers=headers)

    async def relay(self, answer: aiohttp.ClientResponse, reader: Events) -> web.StreamResponse:
        if answer.content_type != EVENT_STREAM:
            return await self.whole(answer)
        stream = self._stream
        while data := await answer.content.readany():
            if not (events := reader.take(data)):
                continue
            try:
                if not self.begun:
                    self.begun = True
                    await stream.prepare(self._request)
                if reader.complete:
                    return await self.end(events)
                await stream.write(events)
            except ConnectionError:  # the client left
                return stream
        raise LostError(reader.why_incomplete())

    async def fail(self, error: HttpError) -> web.StreamResponse:
        if not self.begun:
            response = error.response()
            response.headers.update(self._headers)
            return response
        return await self.end(event(error.body()) + END_OF_STREAM)

    async def end(self, last: bytes = b"") -> web.StreamResponse:
        with suppress(ConnectionError):
            await self._stream.write_eof(last)
        return self._stream


class Dispatch(Protocol):
    """How one engine's pods take one request."""

    def reusable_route(self) -> Route | None:
        """One that would save work already done."""

    async def attempt(self, route: Route) -> web.StreamResponse | None:
        """None asks for another route. A LegError is the decode pod's."""

    def close(self) -> None: ...


class RoutedRequest:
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
        self.reply = ClientReply(request, self._headers)
        self.hashes = prefix_hashes(body)
        self.retries = Retries()
        self.fingerprint = ""  # of the last decode pod that answered

    def allowed(self) -> list[Pod]:
        if self.reply.begun:
            pods = [p for p in self._candidates(None) if p.identity.fingerprint == self.fingerprint]
        else:
            pods = self._candidates(self.body.get("model"))
        return self.retries.allowed(pods, time.monotonic())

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

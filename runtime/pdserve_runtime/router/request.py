"""One client's request and its reply, which outlive the pods that serve them."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web

from pdserve_runtime.process import logs
from pdserve_runtime.router.dispatch.streams import Events, PlainEvents, Transcript
from pdserve_runtime.router.legs import LegError, LostError, UnfitError, pod_error, post
from pdserve_runtime.router.pairing import Route
from pdserve_runtime.router.pods import Pod
from pdserve_runtime.router.prefixes import prefix_hashes
from pdserve_runtime.router.usage import METER, Meter, Usage
from pdserve_runtime.web.at_once import reschedule_error
from pdserve_runtime.web.bodies import Json
from pdserve_runtime.web.errors import INCARNATION_HEADER, HttpError
from pdserve_runtime.web.pod_key import PodKey
from pdserve_runtime.web.resume import (
    NOTES_HEADER,
    ORIGIN_HEADER,
    PROMPT_TOKENS_HEADER,
    RESUME_FIELD,
)
from pdserve_runtime.web.sse import END_OF_STREAM, EVENT_STREAM, EVENT_STREAM_HEADERS, event
from pdserve_runtime.web.tracing import ID_HEADER

_KEPT = ("Content-Type", "Retry-After")


class ClientReply:
    def __init__(self, request: web.Request, headers: dict[str, str], meter: Meter) -> None:
        self._request, self._headers, self._meter = request, headers, meter
        self._stream = web.StreamResponse(headers=EVENT_STREAM_HEADERS | headers)
        self.writes = 0

    @property
    def begun(self) -> bool:
        """Whether the client has part of an answer."""
        return self.writes > 0

    async def whole(self, answer: aiohttp.ClientResponse) -> web.Response:
        headers = self._headers | {n: answer.headers[n] for n in _KEPT if n in answer.headers}
        self._meter.read_whole(body := await answer.read())
        return web.Response(status=answer.status, body=body, headers=headers)

    async def stream(self, answer: aiohttp.ClientResponse, reader: Events) -> web.StreamResponse:
        while data := await answer.content.readany():
            if not (events := self._meter.read_events(reader.take(data))):
                continue
            try:
                self.writes += 1
                if self.writes == 1:
                    await self._stream.prepare(self._request)
                if reader.complete:
                    return await self.end(events)
                await self._stream.write(events)
            except ConnectionError:  # the client left
                return self._stream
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


class RoutedRequest:
    def __init__(
        self, request: web.Request, body: Json, http: aiohttp.ClientSession, pod_key: PodKey
    ) -> None:
        self.body, self.hashes = body, prefix_hashes(body)
        self.path, self._http, self._pod_key = request.path, http, pod_key
        self._meter = request[METER] = Meter(request.path, body)
        self._headers = {ID_HEADER: logs.request_id.get()}
        self._transcript = Transcript()
        self.reply = ClientReply(request, self._headers, self._meter)

    @property
    def is_resumable(self) -> bool:
        """Whether another pod could carry on the stream that the client has begun to get."""
        return self._transcript.is_resumable

    def resume_fields(self) -> Json:
        return {RESUME_FIELD: self._transcript.resume()} if self.reply.begun else {}

    @asynccontextmanager
    async def post(
        self, pod: Pod, incarnation: str, fields: Json, headers: dict[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends the request with `fields` added. A LegError in the block is put down to `pod`."""
        pod.prefixes.add(self.hashes)
        headers = self._headers | {INCARNATION_HEADER: incarnation} | (headers or {})
        headers |= self._pod_key.headers()
        try:
            async with post(self._http, pod, self.path, self.body | fields, headers) as answer:
                # Once one pod has accepted the request, another's 4xx is not the client's fault.
                if self.reply.begun and answer.status != 200:
                    raise UnfitError(pod_error(answer.status, await answer.read()))
                yield answer
        except LegError as failure:
            failure.suspects.append(pod)
            raise

    async def decode(
        self, route: Route, fields: Json, on_accepted: Callable[[], None]
    ) -> web.StreamResponse:
        """Runs the decode leg, and passes its answer on from where the client's stream stands."""
        events: Events = PlainEvents()
        headers = {NOTES_HEADER: "1"} if route.abilities.resumes_streams else {}
        fields = fields | self._meter.fields | self.resume_fields()
        try:
            async with self.post(route.decode, route.incarnation, fields, headers) as answer:
                if answer.status == 200:
                    on_accepted()
                if answer.content_type == EVENT_STREAM:
                    if ORIGIN_HEADER in answer.headers:
                        events = self._transcript
                    return await self._stream(answer, events)
                if error := reschedule_error(await answer.read()):
                    raise LostError(error)
                return await self.reply.whole(answer)
        except LegError:
            if events.complete:
                return await self.reply.end()
            if self.reply.begun:
                self.body.pop("model", None)  # the next pod may serve these weights by another name
            raise

    async def _stream(self, answer: aiohttp.ClientResponse, events: Events) -> web.StreamResponse:
        self._transcript.begin_leg(answer.headers.get(ORIGIN_HEADER, ""))
        try:
            return await self.reply.stream(answer, events)
        finally:
            prompt_tokens = int(answer.headers.get(PROMPT_TOKENS_HEADER, 0))
            self._meter.streamed = Usage(prompt_tokens, events.tokens)


class Dispatch(ABC):
    """One way in which a request crosses two pods. It leaves every retry to `retries`."""

    def __init__(self, request: RoutedRequest) -> None:
        self.request = request

    @abstractmethod
    async def attempt(self, route: Route, on_accepted: Callable[[], None]) -> web.StreamResponse:
        """Tries the route once. Raises a LegError that says which pod failed, and how."""

    def reusable_route(self, pods: list[Pod]) -> Route | None:
        """A route among `pods` that can use the prefill of an earlier attempt."""
        return None

    def close(self) -> None:  # noqa: B027
        """Frees whatever a pod still holds for the request."""

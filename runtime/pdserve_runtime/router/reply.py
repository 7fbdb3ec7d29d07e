"""The client's side of a request. A stream outlives the pods that feed it."""

from contextlib import suppress
from typing import Protocol

import aiohttp
from aiohttp import web

from pdserve_runtime.router.legs import LostError
from pdserve_runtime.server.errors import ApiError
from pdserve_runtime.server.service import END_OF_STREAM, EVENT_STREAM, EVENT_STREAM_HEADERS, event

_KEPT = ("Content-Type", "Retry-After")


class Events(Protocol):
    """Reads one engine's streams."""

    complete: bool

    def take(self, data: bytes) -> bytes: ...

    def why_incomplete(self) -> ApiError: ...


class Reply:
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

    async def fail(self, error: ApiError) -> web.StreamResponse:
        if not self.begun:
            response = error.response()
            response.headers.update(self._headers)
            return response
        return await self.end(event(error.body()) + END_OF_STREAM)

    async def end(self, last: bytes = b"") -> web.StreamResponse:
        with suppress(ConnectionError):
            await self._stream.write_eof(last)
        return self._stream

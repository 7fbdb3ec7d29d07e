"""Passes a stock engine's stream on to the router."""

from collections.abc import Callable
from contextlib import suppress

import aiohttp
from aiohttp import web

from pdserve_runtime.web.sse import EVENT_STREAM_HEADERS


class BrokenStreamError(Exception):
    """The engine's stream says that it has given the request up."""


async def pass_stream(
    request: web.Request,
    answer: aiohttp.ClientResponse,
    translate: Callable[[bytes], bytes] = bytes,
    *,
    begun: bytes = b"",
    headers: dict[str, str] | None = None,
) -> web.StreamResponse:
    """`begun` is what has been read of the stream already."""
    stream = web.StreamResponse(headers=EVENT_STREAM_HEADERS | (headers or {}))
    # A broken stream needs no error of its own, since the router notices that its end is missing.
    with suppress(aiohttp.ClientError, ConnectionError, BrokenStreamError):
        await stream.prepare(request)
        data = begun or await answer.content.readany()
        while data:
            if events := translate(data):
                await stream.write(events)
            data = await answer.content.readany()
        await stream.write_eof()
    return stream

"""Passes the router's requests on to FastDeploy.

So the pod itself knows when its work has ended, however many routers send it, and refuses a
request that is meant for an earlier run or comes during a drain. FastDeploy can do neither.
"""

from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web

from pdserve_runtime.sidecar.state import SidecarState
from pdserve_runtime.web.bodies import json_body, raw_body
from pdserve_runtime.web.errors import HttpError, check_incarnation, not_ready
from pdserve_runtime.web.handoff import PAIR_FIELD
from pdserve_runtime.web.sse import EVENT_STREAM, EVENT_STREAM_HEADERS

_CLIENTS_FAULT = ("invalid_request_error", "invalid_request")  # of chat, and of completions
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=1800)


async def forward(
    request: web.Request, http: aiohttp.ClientSession, port: int, state: SidecarState
) -> web.StreamResponse:
    check_incarnation(request, state.incarnation)
    if state.phase != "Ready":
        raise not_ready()
    if not json_body(request).get(PAIR_FIELD):
        raise HttpError(400, "a FastDeploy pod cannot serve alone; send this to the router")
    data = aiohttp.BytesPayload(raw_body(request), content_type="application/json")
    url = f"http://127.0.0.1:{port}{request.path}"
    try:
        async with http.post(url, data=data, timeout=_TIMEOUT, allow_redirects=False) as answer:
            if answer.content_type == EVENT_STREAM:
                return await _stream(request, answer)
            return _whole(answer.status, await answer.read())
    except aiohttp.ClientConnectorError as error:
        raise not_ready("FastDeploy has stopped listening") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        message = f"the connection to FastDeploy failed ({type(error).__name__})"
        raise HttpError(502, message) from error


async def _stream(request: web.Request, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    stream = web.StreamResponse(headers=EVENT_STREAM_HEADERS)
    with suppress(aiohttp.ClientError, TimeoutError, ConnectionError):  # the router misses [DONE]
        await stream.prepare(request)
        async for data in answer.content.iter_any():
            await stream.write(data)
        await stream.write_eof()
    return stream


def _whole(status: int, body: bytes) -> web.Response:
    if status == 304:
        raise not_ready("FastDeploy's weights are not in place")
    # FastDeploy answers 500 to a bad request too, which the router would try on other pods.
    with suppress(msgspec.DecodeError, UnicodeDecodeError, TypeError, KeyError):
        if status == 500 and msgspec.json.decode(body)["error"]["type"] in _CLIENTS_FAULT:
            status = 400
    return web.Response(status=status, body=body, content_type="application/json")

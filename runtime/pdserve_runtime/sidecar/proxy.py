"""Passes the router's requests on to FastDeploy.

So the pod itself knows when its work has ended, however many routers send it, and refuses a
request that is meant for an earlier run or comes during a drain. FastDeploy can do neither.
"""

from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web

from pdserve_runtime.server.bodies import json_body, raw_body
from pdserve_runtime.server.errors import ApiError
from pdserve_runtime.server.service import EVENT_STREAM_HEADERS, INCARNATION_HEADER
from pdserve_runtime.sidecar.state import SidecarState

DISPATCH_FIELD = "disaggregate_info"
_CLIENTS_FAULT = ("invalid_request_error", "invalid_request")  # of chat, and of completions
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=1800)


async def forward(
    request: web.Request, http: aiohttp.ClientSession, port: int, state: SidecarState
) -> web.StreamResponse:
    if request.headers.get(INCARNATION_HEADER, state.incarnation) != state.incarnation:
        raise ApiError(503, "another pod has this address now", code="wrong_pod")
    if state.phase != "Ready":
        raise ApiError(503, "this pod is not ready; see its /status", code="not_ready")
    if not json_body(request).get(DISPATCH_FIELD):
        raise ApiError(400, "a FastDeploy pod cannot serve alone; send this to the router")
    data = aiohttp.BytesPayload(raw_body(request), content_type="application/json")
    url = f"http://127.0.0.1:{port}{request.path}"
    try:
        async with http.post(url, data=data, timeout=_TIMEOUT, allow_redirects=False) as answer:
            if answer.content_type == EVENT_STREAM_HEADERS["Content-Type"]:
                return await _stream(request, answer)
            return _whole(answer.status, await answer.read())
    except aiohttp.ClientConnectorError as error:
        raise ApiError(503, "FastDeploy has stopped listening", code="not_ready") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        message = f"the connection to FastDeploy failed ({type(error).__name__})"
        raise ApiError(502, message) from error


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
        raise ApiError(503, "FastDeploy's weights are not in place", code="not_ready")
    # FastDeploy answers 500 to a bad request too, which the router would try on other pods.
    with suppress(msgspec.DecodeError, UnicodeDecodeError, TypeError, KeyError):
        if status == 500 and msgspec.json.decode(body)["error"]["type"] in _CLIENTS_FAULT:
            status = 400
    return web.Response(status=status, body=body, content_type="application/json")

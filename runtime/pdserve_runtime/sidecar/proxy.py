"""Passes a request on to the stock engine, and its answer back to the router.

Because it sees every request, the sidecar knows when the pod's work has ended, and can refuse a
request that is meant for an earlier run or comes during a drain.
"""

from collections.abc import Callable
from contextlib import suppress

import aiohttp
from aiohttp import web

from pdserve_runtime.contract import AT_ONCE
from pdserve_runtime.sidecar.state import SidecarState
from pdserve_runtime.web.at_once import PAIR_FIELD
from pdserve_runtime.web.bodies import Json, json_body, raw_body
from pdserve_runtime.web.errors import HttpError, check_incarnation, not_ready
from pdserve_runtime.web.sse import EVENT_STREAM, EVENT_STREAM_HEADERS

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=1800)
_METRICS_TIMEOUT = aiohttp.ClientTimeout(30)


async def forward(
    request: web.Request,
    http: aiohttp.ClientSession,
    api: str,
    state: SidecarState,
    check_fields: Callable[[Json], None],
    true_status: Callable[[int, bytes], int],
) -> web.StreamResponse:
    check_incarnation(request, state.incarnation)
    if state.phase != "Ready":
        raise not_ready()
    _check_body(json_body(request), state, check_fields)
    data = aiohttp.BytesPayload(raw_body(request), content_type="application/json")
    url = api + request.path
    try:
        async with http.post(url, data=data, timeout=_TIMEOUT, allow_redirects=False) as answer:
            if answer.content_type == EVENT_STREAM:
                return await _stream(request, answer)
            body = await answer.read()
            return web.json_response(body=body, status=true_status(answer.status, body))
    except aiohttp.ClientConnectorError as error:
        raise not_ready(f"{state.title} has stopped listening") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        message = f"the connection to {state.title} failed ({type(error).__name__})"
        raise HttpError(502, message) from error


async def pass_metrics(http: aiohttp.ClientSession, api: str, _: web.Request) -> web.Response:
    try:
        async with http.get(f"{api}/metrics", timeout=_METRICS_TIMEOUT) as answer:
            headers = {"Content-Type": answer.headers.get("Content-Type", "text/plain")}
            return web.Response(status=answer.status, body=await answer.read(), headers=headers)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise not_ready("the engine does not answer; see the pod's /status") from error


def _check_body(body: Json, state: SidecarState, check_fields: Callable[[Json], None]) -> None:
    if state.abilities.dispatch == AT_ONCE and not body.get(PAIR_FIELD):
        raise HttpError(400, f"a {state.title} pod cannot serve alone; send this to the router")
    check_fields(body)


async def _stream(request: web.Request, answer: aiohttp.ClientResponse) -> web.StreamResponse:
    stream = web.StreamResponse(headers=EVENT_STREAM_HEADERS)
    # A broken stream needs no error of its own, since the router notices that [DONE] is missing.
    with suppress(aiohttp.ClientError, TimeoutError, ConnectionError):
        await stream.prepare(request)
        async for data in answer.content.iter_any():
            await stream.write(data)
        await stream.write_eof()
    return stream

"""Carries one request through its pods, in vLLM's prefill/decode protocol."""

import asyncio
import logging
import secrets
import uuid
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from pdserve_runtime.contract import RouterConfig
from pdserve_runtime.router.models import Models
from pdserve_runtime.router.pairing import choose_route
from pdserve_runtime.router.pods import Pod
from pdserve_runtime.router.prefixes import prefix_hashes, prompt_chars
from pdserve_runtime.server import handoff
from pdserve_runtime.server.errors import ApiError
from pdserve_runtime.server.service import (
    END_OF_STREAM,
    EVENT_STREAM_HEADERS,
    INCARNATION_HEADER,
    event,
    read_body,
)

# An answer that is not streamed is silent until it is whole.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=1800)
_RELEASE_TIMEOUT = aiohttp.ClientTimeout(10)

log = logging.getLogger(__name__)

Json = dict[str, Any]


class Relay:
    def __init__(self, config: RouterConfig, models: Models, http: aiohttp.ClientSession) -> None:
        self._config, self._models, self._http = config, models, http
        self._releases: set[asyncio.Task[None]] = set()

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        self._models.check(body.get("model"))
        body.pop(handoff.FIELD, None)  # a client must not choose whom a pod dials
        hashes = prefix_hashes(body)
        hand_off = prompt_chars(body) >= self._config.min_handoff_chars
        route = choose_route(self._models.pods_for(body.get("model")), hashes, hand_off=hand_off)
        if route is None:
            raise ApiError(503, "no decode pod is ready")
        headers = {"X-Request-Id": request.headers.get("X-Request-Id") or uuid.uuid4().hex}

        with route.decode.busy(), ExitStack() as until_pulled:
            if route.prefill:
                name = secrets.token_hex(16)
                until_pulled.callback(self._release, route.prefill, name)
                route.prefill.prefixes.add(hashes)
                with route.prefill.busy():
                    leg = _prefill_leg(body, name)
                    async with self._post(route.prefill, request.path, leg, headers) as answer:
                        if answer.status != 200:
                            return await _copy(answer, headers)
                        lease = msgspec.json.decode(await answer.read())[handoff.FIELD]
                body[handoff.FIELD] = lease
            route.decode.prefixes.add(hashes)
            async with self._post(route.decode, request.path, body, headers) as answer:
                if answer.status == 200:
                    until_pulled.pop_all()
                if answer.content_type == EVENT_STREAM_HEADERS["Content-Type"]:
                    return await _stream(request, answer, headers)
                return await _copy(answer, headers)

    def _release(self, pod: Pod, lease_name: str) -> None:
        """In the background, since the request's own task may have been cancelled."""

        async def release() -> None:
            url = f"http://{pod.address}{handoff.LEASES_ROUTE}/{lease_name}"
            with suppress(aiohttp.ClientError, TimeoutError):  # then the lease expires
                (await self._http.delete(url, timeout=_RELEASE_TIMEOUT)).release()

        task = asyncio.create_task(release())
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)

    @asynccontextmanager
    async def _post(
        self, pod: Pod, path: str, body: Json, headers: dict[str, str]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._http.post(
                f"http://{pod.address}{path}",
                data=aiohttp.BytesPayload(
                    msgspec.json.encode(body), content_type="application/json"
                ),
                headers=headers | {INCARNATION_HEADER: pod.incarnation},
                timeout=_TIMEOUT,
            ) as answer:
                yield answer
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _lost(error, headers) from error


def _prefill_leg(body: Json, lease_name: str) -> Json:
    ask = handoff.TransferParams(
        do_remote_decode=True, do_remote_prefill=False, lease_name=lease_name
    )
    limits = {"max_tokens": 1, "max_completion_tokens": None, "min_tokens": None}
    return body | limits | {"stream": False, handoff.FIELD: ask}


async def _copy(answer: aiohttp.ClientResponse, headers: dict[str, str]) -> web.Response:
    kept = {
        name: answer.headers[name]
        for name in ("Content-Type", "Retry-After")
        if name in answer.headers
    }
    return web.Response(status=answer.status, body=await answer.read(), headers=headers | kept)


async def _stream(
    request: web.Request, answer: aiohttp.ClientResponse, headers: dict[str, str]
) -> web.StreamResponse:
    response = web.StreamResponse(headers=EVENT_STREAM_HEADERS | headers)
    with suppress(ConnectionError):  # the client left
        await response.prepare(request)
        async for events in _whole_events(answer, headers):
            await response.write(events)
        await response.write_eof()
    return response


async def _whole_events(
    answer: aiohttp.ClientResponse, headers: dict[str, str]
) -> AsyncIterator[bytes]:
    """A stream that breaks off ends in an error event, never in half of one or in silence."""
    rest = b""
    try:
        while data := await answer.content.readany():
            events, end, rest = (rest + data).rpartition(b"\n\n")
            if events:
                yield events + end
    except (aiohttp.ClientError, TimeoutError) as error:
        yield event(_lost(error, headers).body()) + END_OF_STREAM


def _lost(error: Exception, headers: dict[str, str]) -> ApiError:
    log.warning("request %s: lost its pod: %s", headers["X-Request-Id"], error)
    return ApiError(502, f"the connection to a model pod failed ({type(error).__name__})")

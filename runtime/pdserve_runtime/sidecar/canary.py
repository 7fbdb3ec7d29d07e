"""The canary of a stock engine: one short real request, which crosses a prefill and a decode pod.

It proves that the two engines reach each other and report the KV as sent. No byte is compared.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web
from pydantic import ValidationError
from yarl import URL

from pdserve_runtime.contract import (
    CANARY_OFFER_ROUTE,
    CANARY_PULL_ROUTE,
    CANARY_SECONDS,
    POD_IP_ENV,
    CacheStatus,
    CanaryOffer,
    CanaryResult,
    PodConfig,
    PodStatus,
)
from pdserve_runtime.sidecar.state import SidecarState
from pdserve_runtime.web.bodies import Json, raw_body
from pdserve_runtime.web.errors import INCARNATION_HEADER, HttpError
from pdserve_runtime.web.pod_key import PodKey

_PROMPT = "1, 2,"  # with the answer, it fits the shortest model.maxLength
_TOKENS = 3  # prefill samples the first, so decode must compute some itself
# The request outlives the pull that began it. An engine's first request may compile kernels, and
# a busy one's waits in a queue; if each pull started afresh, neither would ever pass.
_REQUEST_SECONDS = 120
_RESULT_KEPT_SECONDS = 60


class CanaryError(Exception):
    """Says why the canary failed. It may quote an engine, since the only prompt is ours."""


@dataclass(frozen=True)
class Side:
    """One of the two pods, as the canary's request reaches it."""

    role: str
    cache: CacheStatus
    http: aiohttp.ClientSession
    url: URL
    headers: dict[str, str]

    async def complete(self, body: Json) -> bytes:
        try:
            async with self.http.post(
                self.url / "v1/completions", json=body, headers=self.headers, allow_redirects=False
            ) as answer:
                data = await answer.read()
        except aiohttp.ClientError as error:
            cause = type(error).__name__
            raise CanaryError(f"the connection to {self.role} failed ({cause})") from error
        if answer.status != 200:
            raise CanaryError(f"{self.role} answered {answer.status}: {_error_in(data)}")
        return data


# Sends a request through prefill and decode in the engine's own way, and returns decode's answer.
Crossing = Callable[[Side, Side, Json], Awaitable[bytes]]


class RequestCanary:
    def __init__(
        self,
        config: PodConfig,
        state: SidecarState,
        http: aiohttp.ClientSession,
        api: str,
        crossing: Crossing,
    ) -> None:
        self._config, self._state, self._http, self._api = config, state, http, URL(api)
        self._crossing, self._key = crossing, PodKey(config.pod_key_file)
        self._trials: dict[tuple[CanaryOffer, str], asyncio.Task[str | None]] = {}

    def routes(self) -> list[web.RouteDef]:
        if self._config.role == "prefill":
            return [web.post(CANARY_OFFER_ROUTE, self._offer)]
        return [web.post(CANARY_PULL_ROUTE, self._pull)]

    async def _offer(self, _: web.Request) -> web.Response:
        offer = CanaryOffer(
            host=os.environ.get(POD_IP_ENV, "127.0.0.1"),
            port=self._config.port,
            incarnation=self._state.incarnation,
            lease="",
        )
        return web.json_response(text=offer.model_dump_json())

    async def _pull(self, request: web.Request) -> web.Response:
        try:
            offer = CanaryOffer.model_validate_json(raw_body(request))
        except ValidationError as error:
            raise HttpError(400, "the body must be a prefill pod's canary offer") from error
        incarnation = self._state.incarnation
        result = CanaryResult(incarnation=incarnation, error=await self.join(offer, incarnation))
        return web.json_response(text=result.model_dump_json())

    async def join(self, offer: CanaryOffer, incarnation: str) -> str | None:
        """Waits for the pair's one request, which is sent unless an earlier pull left it."""
        pair = offer, incarnation
        if (trial := self._trials.get(pair)) is None:
            trial = self._trials[pair] = asyncio.create_task(self._why_failed(offer))

            def forget() -> None:
                if self._trials.get(pair) is trial:
                    del self._trials[pair]

            asyncio.get_running_loop().call_later(_REQUEST_SECONDS + _RESULT_KEPT_SECONDS, forget)
        await asyncio.wait([trial], timeout=CANARY_SECONDS)
        if not trial.done():
            return f"a request through both has had no answer for {CANARY_SECONDS} s or more"
        self._trials.pop(pair, None)
        return trial.result()

    async def _why_failed(self, offer: CanaryOffer) -> str | None:
        body = {"model": self._config.model.served_name, "prompt": _PROMPT}
        limits = {"min_tokens": _TOKENS, "max_tokens": _TOKENS}
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                prefill, decode = await self._sides(offer)
                tokens = _tokens_in(await self._crossing(prefill, decode, body | limits))
        except TimeoutError:
            return f"a request through both had no answer in {_REQUEST_SECONDS} s"
        except CanaryError as error:
            return str(error)
        return None if tokens >= _TOKENS else f"decode answered with {tokens} of {_TOKENS} tokens"

    async def _sides(self, offer: CanaryOffer) -> tuple[Side, Side]:
        try:
            url = URL.build(scheme="http", host=offer.host, port=offer.port)
            async with self._http.get(url / "status", allow_redirects=False) as answer:
                theirs = PodStatus.model_validate_json(await answer.read()).cache
        except (aiohttp.ClientError, ValueError) as error:
            cause = type(error).__name__
            raise CanaryError(f"decode cannot read prefill's /status ({cause})") from error
        ours = self._state.status().cache
        if ours is None or self._state.phase != "Ready":
            raise CanaryError(f"decode is not ready: {self._state.stage}")
        if theirs is None or theirs.incarnation != offer.incarnation:
            raise CanaryError("prefill has restarted since its offer")
        if theirs.fingerprint != ours.fingerprint:
            raise CanaryError("their fingerprints differ")
        headers = self._key.headers() | {INCARNATION_HEADER: offer.incarnation}
        prefill = Side("prefill", theirs, self._http, url, headers)
        return prefill, Side("decode", ours, self._http, self._api, {})


def _json(data: bytes) -> object:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(data)
    return None


def _error_in(answer: bytes) -> str:
    match _json(answer):
        case {"error": {"message": str(message)}}:
            return message[:300]
    return "no cause was given"


def _tokens_in(answer: bytes) -> int:
    match _json(answer):
        case {"usage": {"completion_tokens": int(tokens)}}:
            return tokens
    return 0

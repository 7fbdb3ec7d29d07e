"""The canary routes of a stock engine's pod. Real requests cross a prefill and a decode pod."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import aiohttp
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
from pdserve_runtime.sidecar.engine_api import EngineApi, error_in
from pdserve_runtime.sidecar.state import SidecarState
from pdserve_runtime.web.bodies import Json, raw_body
from pdserve_runtime.web.errors import INCARNATION_HEADER, HttpError
from pdserve_runtime.web.pod_key import PodKey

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
            raise CanaryError(f"{self.role} answered {answer.status}: {error_in(data)}")
        return data


# Raises a CanaryError, or returns why the requests that crossed have proved nothing of the KV.
Proof = Callable[[Side, Side], Awaitable[str | None]]


class RequestCanary:
    def __init__(
        self,
        config: PodConfig,
        state: SidecarState,
        http: aiohttp.ClientSession,
        api: EngineApi,
        proof: Proof,
    ) -> None:
        self._config, self._state, self._http, self._api = config, state, http, api
        self._proof, self._key = proof, PodKey(config.pod_key_file)
        self._trials: dict[tuple[CanaryOffer, str], asyncio.Task[CanaryResult]] = {}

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
        result = await self.join(offer, self._state.incarnation)
        return web.json_response(text=result.model_dump_json())

    async def join(self, offer: CanaryOffer, incarnation: str) -> CanaryResult:
        """Waits for the pair's one trial, which is begun unless an earlier pull left it."""
        pair = offer, incarnation
        if (trial := self._trials.get(pair)) is None:
            trial = self._trials[pair] = asyncio.create_task(self._try(offer, incarnation))

            def forget() -> None:
                if self._trials.get(pair) is trial:
                    del self._trials[pair]

            asyncio.get_running_loop().call_later(_REQUEST_SECONDS + _RESULT_KEPT_SECONDS, forget)
        await asyncio.wait([trial], timeout=CANARY_SECONDS)
        if not trial.done():
            cause = f"a request through both has had no answer for {CANARY_SECONDS} s or more"
            return CanaryResult(incarnation=incarnation, error=cause)
        self._trials.pop(pair, None)
        return trial.result()

    async def _try(self, offer: CanaryOffer, incarnation: str) -> CanaryResult:
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                unchecked = await self._proof(*await self._sides(offer))
            return CanaryResult(incarnation=incarnation, unchecked=unchecked)
        except TimeoutError:
            cause = f"a request through both had no answer in {_REQUEST_SECONDS} s"
        except (CanaryError, HttpError) as error:
            cause = str(error)
        return CanaryResult(incarnation=incarnation, error=cause)

    async def _sides(self, offer: CanaryOffer) -> tuple[Side, Side]:
        try:
            url = URL.build(scheme="http", host=offer.host, port=offer.port)
            async with self._http.get(url / "status", allow_redirects=False) as answer:
                theirs = PodStatus.model_validate_json(await answer.read()).cache
        except (aiohttp.ClientError, ValueError) as error:
            cause = type(error).__name__
            raise CanaryError(f"decode cannot read prefill's /status ({cause})") from error
        ours = self._state.cache
        if ours is None or self._state.phase != "Ready":
            raise CanaryError(f"decode is not ready: {self._state.stage}")
        if theirs is None or theirs.incarnation != offer.incarnation:
            raise CanaryError("prefill has restarted since its offer")
        if theirs.fingerprint != ours.fingerprint:
            raise CanaryError("their fingerprints differ")
        headers = self._key.headers() | {INCARNATION_HEADER: offer.incarnation}
        prefill = Side("prefill", theirs, self._http, url, headers)
        return prefill, Side("decode", ours, self._api.http, URL(self._api.url), {})

"""The routes by which the operator has this pod's cache owner offer or pull a canary."""

import asyncio
import itertools
from collections.abc import Callable

import msgspec
from aiohttp import web
from pydantic import ValidationError

from pdserve_runtime.cache.messages import CanaryMoved, MoveCanary, Ticket
from pdserve_runtime.contract import (
    CANARY_OFFER_ROUTE,
    CANARY_PULL_ROUTE,
    CANARY_SECONDS,
    CanaryOffer,
    CanaryResult,
)
from pdserve_runtime.web.bodies import raw_body
from pdserve_runtime.web.errors import HttpError


class CanaryLink:
    def __init__(self) -> None:
        self._send: Callable[[MoveCanary], None] | None = None
        self._incarnation = ""
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[CanaryMoved]] = {}

    def open(self, send: Callable[[MoveCanary], None], incarnation: str) -> None:
        self._send, self._incarnation = send, incarnation

    def deliver(self, answer: CanaryMoved) -> None:
        waiting = self._waiting.get(answer.id)
        if waiting and not waiting.done():
            waiting.set_result(answer)

    def routes(self) -> list[web.RouteDef]:
        return [web.post(CANARY_OFFER_ROUTE, self._offer), web.post(CANARY_PULL_ROUTE, self._pull)]

    async def _offer(self, _: web.Request) -> web.Response:
        answer = await self._ask(None)
        if answer.ticket is None:
            raise HttpError(503, str(answer.error))
        offer = CanaryOffer(**msgspec.structs.asdict(answer.ticket))
        return web.json_response(text=offer.model_dump_json())

    async def _pull(self, request: web.Request) -> web.Response:
        try:
            offer = CanaryOffer.model_validate_json(raw_body(request))
        except ValidationError as error:
            raise HttpError(400, f"the body must be what {CANARY_OFFER_ROUTE} gave") from error
        answer = await self._ask(Ticket(**dict(offer)))
        result = CanaryResult(incarnation=self._incarnation, error=answer.error)
        return web.json_response(text=result.model_dump_json())

    async def _ask(self, ticket: Ticket | None) -> CanaryMoved:
        if self._send is None:
            raise HttpError(503, "the cache is not ready")
        order = MoveCanary(next(self._ids), ticket)
        answer: asyncio.Future[CanaryMoved] = asyncio.Future()
        self._waiting[order.id] = answer
        self._send(order)
        try:
            return await asyncio.wait_for(answer, CANARY_SECONDS)
        except TimeoutError:
            return CanaryMoved(order.id, error=f"the cache owner took over {CANARY_SECONDS} s")
        finally:
            del self._waiting[order.id]

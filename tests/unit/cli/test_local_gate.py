"""`pdserve local` with a canary that fails at first. Both pods are one stand-in server."""

import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from pdserve_cli import local_gate
from pdserve_runtime.contract import CANARY_OFFER_ROUTE, CANARY_PULL_ROUTE


async def move(seconds):
    offer = {"host": "127.0.0.1", "port": 1, "incarnation": "one", "lease": ""}
    results = iter([{"error": "no answer yet"}, {}])

    async def answer(request):
        is_offer = request.path == CANARY_OFFER_ROUTE
        return web.json_response(offer if is_offer else {"incarnation": "one"} | next(results))

    app = web.Application()
    app.add_routes([web.post(route, answer) for route in (CANARY_OFFER_ROUTE, CANARY_PULL_ROUTE)])
    async with TestServer(app) as pods, aiohttp.ClientSession() as http:
        await local_gate._move(http, {"p": pods.port, "d": pods.port}, "key", seconds)


def test_it_asks_again_until_the_deadline(capsys):
    asyncio.run(move(60))
    shown = capsys.readouterr()
    assert "no answer yet; trying again" in shown.err and "p to d is verified" in shown.out
    with pytest.raises(local_gate.LocalError, match="d cannot pull a canary from p: no answer"):
        asyncio.run(move(0))

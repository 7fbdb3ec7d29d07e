"""Starts the router."""

import asyncio
import sys
from contextlib import suppress

import aiohttp
import uvloop
from aiohttp import web

from pdserve_runtime import logs
from pdserve_runtime.contract import RouterConfig, StaticDiscovery
from pdserve_runtime.errors import FatalError
from pdserve_runtime.router.pairing import choose_route
from pdserve_runtime.router.pods import Pods
from pdserve_runtime.router.relay import Relay
from pdserve_runtime.server.service import cancel_on_signals, listen, models_route, read_config


def routes(config: RouterConfig, pods: Pods, relay: Relay) -> list[web.RouteDef]:
    async def livez(_: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def readyz(_: web.Request) -> web.Response:
        serving = pods.serving()
        ready = choose_route(serving, [], hand_off=False) is not None
        if isinstance(config.discovery, StaticDiscovery):
            # With no cluster, this is the only place to ask whether everything is up.
            ready = ready and len(serving) == len(config.discovery.addresses)
        return web.Response(
            status=200 if ready else 503, text=f"model pods ready: {len(serving)}\n"
        )

    return [
        web.get("/livez", livez),
        web.get("/readyz", readyz),
        web.get("/health", readyz),
        models_route(config.served_name),
        web.post("/v1/chat/completions", relay.complete),
        web.post("/v1/completions", relay.complete),
    ]


async def serve() -> None:
    config = read_config(RouterConfig)
    cancel_on_signals()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        tasks = asyncio.TaskGroup()
        pods = Pods(http, tasks)
        async with (
            listen(config.host, config.port, routes(config, pods, Relay(config, pods, http))),
            tasks,
        ):
            if isinstance(config.discovery, StaticDiscovery):
                pods.set_addresses(set(config.discovery.addresses))
            else:
                from pdserve_runtime.router.endpoints import follow_endpoints  # a large import

                await follow_endpoints(config.discovery, pods.set_addresses)


def main() -> None:
    logs.configure("router")
    try:
        with suppress(asyncio.CancelledError):
            uvloop.run(serve())
    except FatalError as error:
        sys.exit(str(error))

"""Starts the router."""

import asyncio
import sys
from contextlib import AsyncExitStack, suppress

import aiohttp
import uvloop
from aiohttp import web

from pdserve_runtime import logs
from pdserve_runtime.contract import RouterConfig, RouterStatus, StaticDiscovery
from pdserve_runtime.errors import FatalError
from pdserve_runtime.router.models import Models
from pdserve_runtime.router.pairing import choose_route
from pdserve_runtime.router.pods import Pods
from pdserve_runtime.router.relay import Relay
from pdserve_runtime.server.service import cancel_on_signals, listen, models_route, read_config


def routes(config: RouterConfig, pods: Pods, models: Models, relay: Relay) -> list[web.RouteDef]:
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
        models_route(models.served),
        web.post("/v1/chat/completions", relay.complete),
        web.post("/v1/completions", relay.complete),
    ]


def admin_routes(pods: Pods) -> list[web.RouteDef]:
    async def status(_: web.Request) -> web.Response:
        found = RouterStatus(pods=sorted(pod.address for pod in pods.serving()))
        return web.json_response(text=found.model_dump_json())

    return [web.get("/status", status)]


async def serve() -> None:
    config = read_config(RouterConfig)
    cancel_on_signals()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        tasks = asyncio.TaskGroup()
        pods = Pods(http, tasks, config.deployment)
        models = Models(config.served_name, pods)
        relay = Relay(config, models, http)
        async with AsyncExitStack() as stack:
            if config.admin_port is not None:
                await stack.enter_async_context(
                    listen(config.host, config.admin_port, admin_routes(pods))
                )
            await stack.enter_async_context(
                listen(config.host, config.port, routes(config, pods, models, relay))
            )
            await stack.enter_async_context(tasks)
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

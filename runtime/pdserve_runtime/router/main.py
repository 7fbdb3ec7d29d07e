"""Starts the router."""

import asyncio
import signal
import sys
from contextlib import AsyncExitStack, suppress

import aiohttp
import uvloop

from pdserve_runtime import logs
from pdserve_runtime.contract import RouterConfig, StaticDiscovery
from pdserve_runtime.errors import FatalError
from pdserve_runtime.router.drain import Drain
from pdserve_runtime.router.leases import Releases
from pdserve_runtime.router.models import Models
from pdserve_runtime.router.pods import Pods
from pdserve_runtime.router.relay import Relay
from pdserve_runtime.router.routes import admin_routes, client_routes
from pdserve_runtime.server.service import cancel_on_signals, listen, read_config


async def serve() -> None:
    config = read_config(RouterConfig)
    cancel_on_signals()
    drain = Drain()
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        connector, cookies = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
        http = await enter(aiohttp.ClientSession(connector=connector, cookie_jar=cookies))
        tasks, releases = asyncio.TaskGroup(), Releases(http)
        pods = Pods(http, tasks, config.deployment)
        relay = Relay(config, pods, Models(config.served_name, pods), http, releases)
        if config.admin_port is not None:
            await enter(listen(config.host, config.admin_port, admin_routes(relay)))
        clients = await enter(listen(config.host, config.port, client_routes(relay), drain.install))

        async with tasks:
            if isinstance(config.discovery, StaticDiscovery):
                pods.set_addresses(set(config.discovery.addresses))
            else:
                from pdserve_runtime.router.endpoints import follow_endpoints  # a large import

                tasks.create_task(follow_endpoints(config.discovery, pods.set_addresses))
            await drain.run(clients, config.drain_timeout_seconds, lambda: bool(releases.pending))
            signal.raise_signal(signal.SIGINT)  # ends the followers


def main() -> None:
    logs.configure("router")
    try:
        with suppress(asyncio.CancelledError):
            uvloop.run(serve())
    except FatalError as error:
        sys.exit(str(error))

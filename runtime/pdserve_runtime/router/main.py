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
from pdserve_runtime.process import cancel_on_signals, read_config
from pdserve_runtime.router.api_keys import require_api_key
from pdserve_runtime.router.drain import Drain
from pdserve_runtime.router.leases import Releases
from pdserve_runtime.router.metrics import RouterMetrics
from pdserve_runtime.router.models import Models
from pdserve_runtime.router.pods import Pods
from pdserve_runtime.router.relay import Relay
from pdserve_runtime.router.routes import admin_routes, client_routes
from pdserve_runtime.server.bodies import default_budget
from pdserve_runtime.server.service import listen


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
        metrics = RouterMetrics(relay)
        if config.admin_port is not None:
            await enter(listen(config, config.admin_port, [*admin_routes(relay), metrics.route]))
        extensions = [drain.install, metrics.install, *[require_api_key] * config.needs_api_key]
        budget = config.body_budget_bytes or default_budget()
        clients = await enter(
            listen(config, config.port, client_routes(relay), *extensions, body_budget=budget)
        )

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

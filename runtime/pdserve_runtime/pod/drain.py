"""Drains a model pod: refuses new work, finishes the rest, and waits for leases to be pulled."""

import asyncio
import logging
import signal

from aiohttp import web
from aiohttp.typedefs import Handler

from pdserve_runtime.pod.state import PodState
from pdserve_runtime.process.lifecycle import cancel_on_signals
from pdserve_runtime.web.errors import draining, not_ready

log = logging.getLogger(__name__)


def counted(state: PodState, routes: list[web.RouteDef]) -> list[web.RouteDef]:
    """Wraps the POST routes, so that a drain refuses new requests and waits for running ones."""

    def count(handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if state.draining:
                raise draining()
            if state.files_changed:
                raise not_ready(state.stage)
            with state.busy():
                response = await handler(request)
                if not response.prepared:  # send it now, or the drain could end before it is sent
                    await response.prepare(request)
                    await response.write_eof()
                return response

        return handle

    return [
        web.post(route.path, count(route.handler)) if route.method == "POST" else route
        for route in routes
    ]


async def finish_work(state: PodState, seconds: float) -> None:
    if not await state.wait(lambda: state.idle, seconds):
        log.warning("stopping after %g s, with %s", seconds, state.outstanding)


def drain_on_sigterm(state: PodState, seconds: float) -> None:
    """Drains on SIGTERM, and then cancels the calling task. SIGINT cancels it at once."""
    cancel_on_signals(state.stop)
    tasks: list[asyncio.Task[None]] = []

    async def drain() -> None:
        await finish_work(state, seconds)
        signal.raise_signal(signal.SIGINT)

    def begin() -> None:
        if not tasks:
            state.drain()
            tasks.append(asyncio.create_task(drain()))

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, begin)

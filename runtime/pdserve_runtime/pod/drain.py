"""The way out for a pod: refuse new work, finish the rest, and wait for leases to be pulled."""

import asyncio
import logging
import signal

from aiohttp import web
from aiohttp.typedefs import Handler

from pdserve_runtime.pod.state import PodState
from pdserve_runtime.process.lifecycle import cancel_on_signals
from pdserve_runtime.web.errors import draining

log = logging.getLogger(__name__)


def counted(state: PodState, routes: list[web.RouteDef]) -> list[web.RouteDef]:
    """The same routes, with each POST counted as work that a drain waits for."""

    def count(handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if state.draining:
                raise draining()
            with state.busy():
                response = await handler(request)
                if not response.prepared:  # or the pod might end with it unsent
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
    """Cancels the calling task after the drain, or at once on SIGINT."""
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

"""The HTTP server that the supervisor and the router share, with its limits on slow clients."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NoReturn

from aiohttp import web
from aiohttp.typedefs import Handler

from pdserve_runtime.contract import Listener
from pdserve_runtime.errors import FatalError
from pdserve_runtime.web.bodies import read_bodies
from pdserve_runtime.web.errors import HttpError, openai_errors
from pdserve_runtime.web.tracing import trace


@asynccontextmanager
async def listen(
    config: Listener,
    port: int,
    routes: list[web.RouteDef],
    *extensions: Callable[[web.Application], None],
    body_budget: int = 0,
) -> AsyncIterator[web.AppRunner]:
    idle = IdleConnections()
    app = web.Application(middlewares=[idle.note, trace, openai_errors])
    app.add_routes(routes)
    for extend in extensions:
        extend(app)
    app.middlewares.append(read_bodies(body_budget, config.client_timeout_seconds))
    app.on_response_prepare.append(partial(_drop_if_unread, config.client_timeout_seconds))
    # A handler is cancelled when its client leaves, which frees the request's blocks.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5)
    await runner.setup()
    closing = asyncio.create_task(idle.close_after(config.client_timeout_seconds, runner))
    try:
        try:
            await web.TCPSite(runner, config.host or None, port, backlog=1024).start()
        except OSError as error:
            raise FatalError("PortInUse", f"cannot listen on port {port}: {error}") from error
        yield runner
    finally:
        closing.cancel()
        await runner.cleanup()


async def _drop_if_unread(seconds: float, request: web.Request, _: web.StreamResponse) -> None:
    """Has the kernel close the connection if its client reads nothing for `seconds`."""
    with suppress(OSError):
        if sock := request.get_extra_info("socket"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * seconds))


def models_route(names: Callable[[], list[str]]) -> web.RouteDef:
    shared = {"object": "model", "created": int(time.time()), "owned_by": "pdserve"}

    async def models(_: web.Request) -> web.Response:
        data = [{"id": name} | shared for name in names()]
        return web.json_response({"object": "list", "data": data})

    return web.get("/v1/models", models)


def unknown_model(name: object, served: list[str]) -> HttpError:
    others = " or ".join(map(repr, served))
    message = f"the model {str(name)[:200]!r} is not served here; {others} is"
    return HttpError(404, message, param="model", code="model_not_found")


class IdleConnections:
    def __init__(self) -> None:
        self._busy: set[object] = set()
        self._suspects: set[object] = set()  # connections that were idle at the last check

    @web.middleware
    async def note(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._suspects.discard(connection := request.protocol)
        self._busy.add(connection)
        try:
            return await handler(request)
        finally:
            self._busy.discard(connection)

    async def close_after(self, seconds: float, runner: web.AppRunner) -> NoReturn:
        assert runner.server is not None
        while True:
            await asyncio.sleep(seconds)
            idle = {
                one
                for one in runner.server.connections
                if one not in self._busy
                and one.transport
                and not one.transport.get_write_buffer_size()
            }
            for connection in idle & self._suspects:
                connection.force_close()
            self._suspects = {*idle}

"""What the supervisor and the router share as HTTP processes."""

import asyncio
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import web
from pydantic import BaseModel, ValidationError

from pdserve_runtime.contract import CONFIG_ENV, Listener
from pdserve_runtime.errors import FatalError
from pdserve_runtime.server.bodies import read_bodies
from pdserve_runtime.server.errors import ApiError, openai_errors
from pdserve_runtime.server.tracing import trace

EVENT_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
END_OF_STREAM = b"data: [DONE]\n\n"
# Optional. Names the pod that a request is meant for, since an address can pass to another.
INCARNATION_HEADER = "X-Pdserve-Incarnation"

Config = TypeVar("Config", bound=BaseModel)


def read_config(kind: type[Config]) -> Config:
    try:
        return kind.model_validate_json(os.environ.get(CONFIG_ENV, ""))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, [CONFIG_ENV, *first["loc"]]))
        raise FatalError("InvalidConfig", f"{where}: {first['msg']}") from error


def cancel_on_signals(first: Callable[[], None] = lambda: None) -> None:
    """SIGTERM or SIGINT cancels the calling task, once, so that its clean-up is not cut short."""
    task = asyncio.current_task()
    assert task is not None

    def stop() -> None:
        if not task.cancelling():
            first()
            task.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)


@asynccontextmanager
async def listen(
    config: Listener,
    port: int,
    routes: list[web.RouteDef],
    *extensions: Callable[[web.Application], None],
    body_budget: int = 0,
) -> AsyncIterator[web.AppRunner]:
    app = web.Application(middlewares=[trace, openai_errors])
    app.add_routes(routes)
    for extend in extensions:
        extend(app)
    app.middlewares.append(read_bodies(body_budget, config.client_timeout_seconds))
    app.on_response_prepare.append(partial(_drop_if_unread, config.client_timeout_seconds))
    # Cancelling the handler of a client that left is what frees its blocks.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, config.host or None, port, backlog=1024).start()
        except OSError as error:
            raise FatalError("PortInUse", f"cannot listen on port {port}: {error}") from error
        yield runner
    finally:
        await runner.cleanup()


async def _drop_if_unread(seconds: float, request: web.Request, _: web.StreamResponse) -> None:
    """The kernel ends a connection whose client takes nothing for that long, at no cost to us."""
    with suppress(OSError):
        if sock := request.get_extra_info("socket"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * seconds))


def models_route(names: Callable[[], list[str]]) -> web.RouteDef:
    shared = {"object": "model", "created": int(time.time()), "owned_by": "pdserve"}

    async def models(_: web.Request) -> web.Response:
        data = [{"id": name} | shared for name in names()]
        return web.json_response({"object": "list", "data": data})

    return web.get("/v1/models", models)


def unknown_model(name: object, served: list[str]) -> ApiError:
    others = " or ".join(map(repr, served))
    message = f"the model {str(name)[:200]!r} is not served here; {others} is"
    return ApiError(404, message, param="model", code="model_not_found")


def event(data: object) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"

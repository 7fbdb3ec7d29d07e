"""Drains the router: accepts no new connection, and finishes with the clients that it has."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler

# Closing a kept-alive connection races with its next request, so only a quiet one is closed.
_QUIET_SECONDS = 2
_CHECK_SECONDS = 0.02  # aiohttp announces neither a closed connection nor an empty buffer, so poll

log = logging.getLogger(__name__)


class Drain:
    def __init__(self) -> None:
        self._asked = asyncio.Event()
        self._requests = 0
        self._quiet_since = 0.0
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._asked.set)

    def install(self, app: web.Application) -> None:
        @web.middleware
        async def count(request: web.Request, handler: Handler) -> web.StreamResponse:
            self._requests += 1
            try:
                return await handler(request)
            finally:
                self._requests -= 1
                self._quiet_since = time.monotonic()

        async def close_if_draining(_: web.Request, response: web.StreamResponse) -> None:
            if self._asked.is_set():
                response.force_close()
                response.headers["Connection"] = "close"

        app.middlewares.insert(0, count)
        app.on_response_prepare.append(close_if_draining)

    async def run(self, runner: web.AppRunner, seconds: float, busy: Callable[[], bool]) -> None:
        """Waits for SIGTERM, and returns when nothing is left to do or `seconds` have passed."""
        await self._asked.wait()
        self._quiet_since = began = time.monotonic()
        for site in runner.sites:
            await site.stop()
        log.info("draining %d requests", self._requests)
        while time.monotonic() < began + seconds:
            await asyncio.sleep(_CHECK_SECONDS)
            if not (self._requests or busy() or self._connected(runner)):
                return
        log.warning("stopping after %g s, with %d requests", seconds, self._requests)

    def _connected(self, runner: web.AppRunner) -> bool:
        assert runner.server is not None
        still_open = [one.transport for one in runner.server.connections if one.transport]
        if time.monotonic() < self._quiet_since + _QUIET_SECONDS:
            return bool(still_open)
        return any(transport.get_write_buffer_size() for transport in still_open)

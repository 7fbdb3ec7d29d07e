"""Closes connections that bring no request. aiohttp waits for ever for the first one's headers."""

import asyncio
from typing import NoReturn

from aiohttp import web
from aiohttp.typedefs import Handler


class IdleConnections:
    def __init__(self) -> None:
        self._busy: set[object] = set()
        self._suspects: set[object] = set()  # idle ever since the last look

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

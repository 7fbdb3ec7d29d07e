"""Runs servers in turns so short that each meets the same swings in the machine's speed."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

import psutil

from tests.support.pods import Server

_TURN_SECONDS = 0.04  # two turns do not divide the routers' pause, so the two cannot lock in step

Clock = Callable[[], float]


class _Player:
    """A server with its children. They are frozen between turns, so idle time stays their own."""

    def __init__(self, server: Server) -> None:
        parent = psutil.Process(server.process.pid)
        self._processes = [parent, *parent.children(recursive=True)]
        self._lost = 0.0
        self._frozen_at: float | None = None

    def clock(self) -> float:
        return (self._frozen_at or time.monotonic()) - self._lost

    def freeze(self) -> None:
        for process in self._processes:
            process.suspend()
        self._frozen_at = time.monotonic()

    def thaw(self) -> None:
        if self._frozen_at:
            self._lost += time.monotonic() - self._frozen_at
            self._frozen_at = None
        for process in self._processes:
            process.resume()


@asynccontextmanager
async def taking_turns(servers: Sequence[Server]) -> AsyncIterator[list[Clock]]:
    """Yields a clock for each server, which stands still outside that server's turns."""
    players = [_Player(server) for server in servers]

    async def alternate() -> None:
        for player in players:
            player.freeze()
        for player in itertools.cycle(players):
            player.thaw()
            await asyncio.sleep(_TURN_SECONDS)
            player.freeze()

    try:
        async with asyncio.TaskGroup() as group:
            turns = group.create_task(alternate())
            yield [player.clock for player in players]
            turns.cancel()
    finally:
        for player in players:
            player.thaw()

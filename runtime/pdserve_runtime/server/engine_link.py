"""Requests in flight in one engine process."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable

from pdserve_runtime.cache.messages import DeclineLease
from pdserve_runtime.engine.messages import Abort, Output, Sampling, Submit, ToEngine
from pdserve_runtime.server.errors import ApiError
from pdserve_runtime.transfer.wire import Ticket


class EngineLink:
    def __init__(self, send: Callable[[ToEngine], None]) -> None:
        self._send = send
        self._ids = itertools.count()
        self._queues: dict[int, asyncio.Queue[Output | None]] = {}
        self._closed = False

    async def generate(
        self, prompt: list[int], sampling: Sampling, *, wants_lease: bool, ticket: Ticket | None
    ) -> AsyncGenerator[Output]:
        """Closing the generator early frees the request's blocks."""
        request_id = next(self._ids)
        queue = self._queues[request_id] = asyncio.Queue()
        if self._closed:
            queue.put_nowait(None)
        self._send(Submit(request_id, prompt, sampling, wants_lease, ticket))
        finished = False
        try:
            while not finished:
                output = await queue.get()
                if output is None:
                    raise ApiError(503, "the engine stopped before it finished this request")
                if output.error:
                    raise ApiError(500, output.error)
                finished = output.finish is not None
                yield output
        finally:
            del self._queues[request_id]
            if not finished:
                self._send(Abort(request_id))

    def decline(self, ticket: Ticket) -> None:
        self._send(DeclineLease(ticket))

    def deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            if output.id in self._queues:
                self._queues[output.id].put_nowait(output)

    def close(self) -> None:
        self._closed = True
        for queue in self._queues.values():
            queue.put_nowait(None)

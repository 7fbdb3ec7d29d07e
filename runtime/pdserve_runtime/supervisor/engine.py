"""All that the probes, the drain and the exit know of an engine."""

from typing import NoReturn, Protocol

from aiohttp import web

from pdserve_runtime.supervisor.state import PodState


class Engine(Protocol):
    body_budget: int  # bytes, for the requests in flight

    @property
    def state(self) -> PodState: ...

    def routes(self) -> list[web.RouteDef]:
        """Beside the probes. Those that a drain must wait for are `counted`."""

    async def run(self) -> NoReturn:
        """Keeps `state` true. Ends only by cancellation, or with a cause that ends the process."""

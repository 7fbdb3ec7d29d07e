"""Follows a stock engine through the restarts of its container."""

import asyncio
import time
from abc import ABC, abstractmethod
from functools import partial
from typing import NoReturn

import aiohttp
from aiohttp import web

from pdserve_runtime.contract import DRAIN_ROUTE, Failure, PodConfig
from pdserve_runtime.errors import FatalError, ungrouped
from pdserve_runtime.pod.drain import counted, finish_work
from pdserve_runtime.sidecar.canary import Crossing, RequestCanary
from pdserve_runtime.sidecar.processes import Process, ticks_now
from pdserve_runtime.sidecar.proxy import forward, pass_metrics
from pdserve_runtime.sidecar.run import LOOK_SECONDS, EngineRun
from pdserve_runtime.sidecar.state import SidecarState
from pdserve_runtime.web.bodies import Json, default_budget
from pdserve_runtime.web.errors import HttpError
from pdserve_runtime.web.service import listen
from pdserve_runtime.web.tracing import COMPLETION_ROUTES


class Sidecar(ABC):
    _PERMANENT_FAILURES: tuple[str, ...] = ("UserMismatch",)  # a restart would not mend these

    def __init__(
        self, config: PodConfig, title: str, api_port: int, metrics_port: int, crossing: Crossing
    ) -> None:
        self._config, self._api = config, f"http://127.0.0.1:{api_port}"
        self._metrics_port = metrics_port
        self.state, self.body_budget = SidecarState(config, title), default_budget()
        self._last_alive = 0  # when the engine's server was last seen alive, in ticks since boot
        # A kept-alive connection would race with the engine's closing of idle ones.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._http = aiohttp.ClientSession(connector=connector)
        self._canary = RequestCanary(config, self.state, self._http, self._api, crossing)

    def routes(self) -> list[web.RouteDef]:
        work = [web.post(path, self._forward) for path in COMPLETION_ROUTES]
        work += self._canary.routes()
        return [*counted(self.state, work), web.post(DRAIN_ROUTE, self._drain)]

    async def run(self) -> NoReturn:
        metrics = web.get("/metrics", partial(pass_metrics, self._http, self._api))
        with ungrouped():
            async with (
                self._http,
                listen(self._config, self._metrics_port, [metrics]),
                asyncio.TaskGroup() as tasks,
            ):
                tasks.create_task(self._follow_logs())
                while True:
                    await self._follow(await self._next_server())

    @abstractmethod
    def _find_server(self, since_ticks: int) -> Process | None: ...

    @abstractmethod
    def _begin_run(self, server: Process) -> EngineRun: ...

    @abstractmethod
    async def _follow_logs(self) -> NoReturn: ...

    @abstractmethod
    async def _stop_quoting_logs(self) -> None:
        """Called before a run turns Ready. From then on the engine's logs may hold prompts."""

    @abstractmethod
    async def _last_logged_error(self) -> str: ...

    @abstractmethod
    def _check_fields(self, body: Json) -> None:
        """Raises an HttpError for a request that could reach beyond its own answer."""

    @abstractmethod
    def _true_status(self, status: int, body: bytes) -> int:
        """The status that the router should get for a whole answer of the engine."""

    async def _next_server(self) -> Process:
        seconds = self._config.startup_timeout_seconds
        deadline = time.monotonic() + seconds
        while not (server := self._find_server(self._last_alive)):
            if self.state.phase == "Starting" and time.monotonic() > deadline:
                message = f"no {self.state.title} process was seen in {seconds:g} s"
                self.state.run_failed(Failure(reason="StartupTimeout", message=message))
            await asyncio.sleep(LOOK_SECONDS)
        return server

    async def _follow(self, server: Process) -> None:
        self.state.run_began()
        ending = asyncio.create_task(self._wait_for_end(server))
        try:
            # The watch gets its own task: a task group that fails while cancelled drops the cancel.
            run = self._begin_run(server)
            await asyncio.create_task(run.watch(self._http, self._api, self._stop_quoting_logs))
        except FatalError as error:
            if (this := asyncio.current_task()) and this.cancelling():
                raise asyncio.CancelledError from error
            if not (self.state.draining and self.state.idle):  # an exit after a drain is expected
                await self._fail(server, error.failure)
        await ending
        self.state.run_ended()

    async def _wait_for_end(self, server: Process) -> None:
        while (now := ticks_now()) and server.alive:
            self._last_alive = now
            await asyncio.sleep(LOOK_SECONDS)

    async def _fail(self, server: Process, cause: Failure) -> None:
        # Turn unready first, because reading the logs may take long.
        self.state.observed({self.state.title: "failed"}, None)
        if logged := await self._last_logged_error():
            message = f"{cause.message}; the last error logged is {logged}"
            cause = Failure(reason=cause.reason, message=message)
        self.state.run_failed(cause)
        if cause.reason not in self._PERMANENT_FAILURES:
            self.state.alive = False  # the kubelet restarts the container if the kill fails
            server.kill()

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        return await forward(
            request, self._http, self._api, self.state, self._check_fields, self._true_status
        )

    async def _drain(self, request: web.Request) -> web.Response:
        if request.remote != "127.0.0.1":
            raise HttpError(403, "only the pod's own preStop hook may drain it")
        self.state.drain()
        await finish_work(self.state, self._config.drain_timeout_seconds)
        return web.Response(text=f"{self.state.outstanding} left\n")

"""Follows FastDeploy through the restarts of its container."""

import asyncio
import tempfile
import time
from pathlib import Path
from typing import NoReturn

import aiohttp
from aiohttp import web

from pdserve_runtime.contract import DRAIN_ROUTE, Failure, PodConfig
from pdserve_runtime.contract.fastdeploy import FastDeploySettings
from pdserve_runtime.errors import FatalError, ungrouped
from pdserve_runtime.pod.drain import counted, finish_work
from pdserve_runtime.sidecar.fastdeploy.log_files import LogFiles
from pdserve_runtime.sidecar.processes import Process, find_server, ticks_now
from pdserve_runtime.sidecar.proxy import forward
from pdserve_runtime.sidecar.run import LOOK_SECONDS, Run
from pdserve_runtime.sidecar.state import SidecarState
from pdserve_runtime.web.bodies import default_budget
from pdserve_runtime.web.errors import HttpError

_PERMANENT_FAILURES = ("QuantizationOverridden", "UserMismatch")


class Sidecar:
    def __init__(self, config: PodConfig) -> None:
        settings = FastDeploySettings.model_validate(config.engine_settings)
        self._config, self._settings = config, settings
        self.state, self.body_budget = SidecarState(config), default_budget()
        self._last_alive = 0  # when the last run was last seen, in ticks
        self._logs = LogFiles(Path(settings.log_folder))
        # A kept connection would race with FastDeploy's closing of idle ones.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._http = aiohttp.ClientSession(connector=connector)

    def routes(self) -> list[web.RouteDef]:
        work = [
            web.post(path, self._forward) for path in ("/v1/chat/completions", "/v1/completions")
        ]
        hooks = [web.post(DRAIN_ROUTE, self._drain), web.post("/register", _accept_heartbeat)]
        return counted(self.state, work) + hooks

    async def run(self) -> NoReturn:
        with ungrouped():
            async with self._http, asyncio.TaskGroup() as tasks:
                tasks.create_task(self._logs.follow())
                while True:
                    await self._follow(await self._next_server())

    async def _next_server(self) -> Process:
        port, seconds = self._settings.ports.engine_queue, self._config.startup_timeout_seconds
        record = Path(tempfile.gettempdir(), f"pdserve-fastdeploy-{port}")
        deadline = time.monotonic() + seconds
        while not (server := find_server(port, record, self._last_alive)):
            if self.state.phase == "Starting" and time.monotonic() > deadline:
                message = f"no FastDeploy process was seen in {seconds:g} s"
                self.state.run_failed(Failure(reason="StartupTimeout", message=message))
            await asyncio.sleep(LOOK_SECONDS)
        return server

    async def _follow(self, server: Process) -> None:
        self._logs.last_error = ""
        self.state.run_began()
        ending = asyncio.create_task(self._wait_for_end(server))
        run = Run(self._config, self._settings, self.state, server)
        try:
            # In a task of its own: a task group that fails as it is cancelled drops the cancel.
            await asyncio.create_task(run.watch(self._http))
        except FatalError as error:
            if (this := asyncio.current_task()) and this.cancelling():
                raise asyncio.CancelledError from error
            if not (self.state.draining and self.state.idle):  # else it was told to stop
                await self._fail(server, error.failure)
        await ending
        self.state.run_ended()

    async def _wait_for_end(self, server: Process) -> None:
        while (now := ticks_now()) and server.alive:
            self._last_alive = now
            await asyncio.sleep(LOOK_SECONDS)

    async def _fail(self, server: Process, cause: Failure) -> None:
        self.state.observed({"FastDeploy": "failed"}, None)  # at once: the logs may take long
        await asyncio.to_thread(self._logs.copy, last_words=True)
        if self._logs.last_error:
            message = f"{cause.message}; the last error logged is {self._logs.last_error}"
            cause = Failure(reason=cause.reason, message=message)
        self.state.run_failed(cause)
        if cause.reason not in _PERMANENT_FAILURES:
            self.state.alive = False  # for the kubelet, should the signal not end it
            server.kill()

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        return await forward(request, self._http, self._settings.ports.api, self.state)

    async def _drain(self, request: web.Request) -> web.Response:
        if request.remote != "127.0.0.1":
            raise HttpError(403, "only the pod's own preStop hook may drain it")
        self.state.drain()
        await finish_work(self.state, self._config.drain_timeout_seconds)
        return web.Response(text=f"{self.state.outstanding} left\n")


async def _accept_heartbeat(_: web.Request) -> web.Response:
    """FastDeploy insists on a router to register with, and logs an error at each refusal."""
    return web.json_response({"status": "success"})

"""The sidecar of FastDeploy: finds its server, copies its logs and translates its answers."""

import asyncio
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec
from aiohttp import web

from pdserve_runtime.contract import PodConfig
from pdserve_runtime.contract.fastdeploy import FASTDEPLOY_MODULE, FastDeploySettings
from pdserve_runtime.process.lifecycle import read_settings
from pdserve_runtime.sidecar.engine import Sidecar
from pdserve_runtime.sidecar.fastdeploy.log_files import LogFiles
from pdserve_runtime.sidecar.fastdeploy.run import FastDeployRun
from pdserve_runtime.sidecar.processes import Process, find_server
from pdserve_runtime.web.errors import not_ready

_CLIENTS_FAULT = ("invalid_request_error", "invalid_request")  # from chat, and from completions


class FastDeployPod(Sidecar):
    _PERMANENT_FAILURES = (*Sidecar._PERMANENT_FAILURES, "QuantizationOverridden")

    def __init__(self, config: PodConfig) -> None:
        self._settings = read_settings(FastDeploySettings, config)
        super().__init__(config, "FastDeploy", self._settings.ports.api)
        self._logs = LogFiles(Path(self._settings.log_folder))

    def routes(self) -> list[web.RouteDef]:
        return [*super().routes(), web.post("/register", _accept_heartbeat)]

    async def _follow_logs(self) -> NoReturn:
        await self._logs.follow()

    def _find_server(self, since_ticks: int) -> Process | None:
        port = self._settings.ports.engine_queue
        marks = {FASTDEPLOY_MODULE, f"--engine-worker-queue-port={port}"}
        record = Path(tempfile.gettempdir(), f"pdserve-fastdeploy-{port}")
        return find_server(marks, record, since_ticks)

    def _begin_run(self, server: Process) -> FastDeployRun:
        self._logs.last_error = ""
        return FastDeployRun(self._config, self._settings, self.state, server)

    async def _last_logged_error(self) -> str:
        await asyncio.to_thread(self._logs.copy, last_words=True)
        return self._logs.last_error

    def _true_status(self, status: int, body: bytes) -> int:
        if status == 304:
            raise not_ready("FastDeploy's weights are not in place")
        # FastDeploy answers 500 to a bad request too, which the router would try on other pods.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, TypeError, KeyError):
            if status == 500 and msgspec.json.decode(body)["error"]["type"] in _CLIENTS_FAULT:
                return 400
        return status


async def _accept_heartbeat(_: web.Request) -> web.Response:
    """FastDeploy insists on a router to register with, and logs an error at each refusal."""
    return web.json_response({"status": "success"})

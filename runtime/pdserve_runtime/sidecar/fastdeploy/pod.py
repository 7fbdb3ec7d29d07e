"""The sidecar of FastDeploy: finds its server, copies its logs and translates its answers."""

import asyncio
import logging
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import msgspec

from pdserve_runtime.contract import PodConfig
from pdserve_runtime.contract.fastdeploy import FASTDEPLOY_MODULE, FastDeploySettings
from pdserve_runtime.process.lifecycle import read_settings
from pdserve_runtime.sidecar.at_once import cross_at_once
from pdserve_runtime.sidecar.engine import Sidecar
from pdserve_runtime.sidecar.fastdeploy.fields import check_fields
from pdserve_runtime.sidecar.fastdeploy.identity import Checkpoint
from pdserve_runtime.sidecar.fastdeploy.log_files import LogFiles
from pdserve_runtime.sidecar.fastdeploy.run import FastDeployRun, queue_sockets
from pdserve_runtime.sidecar.fetch import fetched_commits
from pdserve_runtime.sidecar.processes import Process, find_server
from pdserve_runtime.web.bodies import Json
from pdserve_runtime.web.errors import not_ready

log = logging.getLogger(__name__)

_CLIENTS_FAULT = ("invalid_request_error", "invalid_request")  # from chat, and from completions


class FastDeployPod(Sidecar):
    _PERMANENT_FAILURES = (*Sidecar._PERMANENT_FAILURES, "QuantizationOverridden")

    def __init__(self, config: PodConfig) -> None:
        self._settings = read_settings(FastDeploySettings, config)
        ports = self._settings.ports
        super().__init__(config, "FastDeploy", ports.api, ports.metrics, cross_at_once)
        self._logs = LogFiles(Path(self._settings.log_folder))
        self._run: FastDeployRun | None = None
        self._words: list[str] = []  # the command line of the server that was found last
        self.state.show_commits(fetched_commits(config, self._settings))
        if self._settings.shares_caches:
            log.warning("args ask for a cache that all API keys and all values of cache_salt share")

    async def _follow_logs(self) -> NoReturn:
        await self._logs.follow()

    def _find_server(self, since_ticks: int) -> Process | None:
        port = self._settings.ports.engine_queue
        marks = {FASTDEPLOY_MODULE, f"--engine-worker-queue-port={port}"}
        record = Path(tempfile.gettempdir(), f"pdserve-fastdeploy-{port}")
        sockets = [path for path in queue_sockets(self._settings.ports) if path.exists()]
        if found := find_server(marks, record, since_ticks):
            server, self._words = found
            return server
        for path in sockets:  # a killed run leaves its sockets, and the next could not bind them
            with suppress(OSError):
                path.unlink()
        return None

    def _begin_run(self, server: Process) -> FastDeployRun:
        self._logs.last_error = ""
        checkpoint = Checkpoint(self._config, self._settings, server, self._words)
        self._run = FastDeployRun(self._settings, checkpoint, self.state, server)
        return self._run

    async def _stop_quoting_logs(self) -> None:
        await asyncio.to_thread(self._logs.stop_quoting)

    async def _last_logged_error(self) -> str:
        await asyncio.to_thread(self._logs.copy, last_words=True)
        return self._logs.last_error

    def _check_fields(self, body: Json) -> None:
        assert self._run is not None
        check_fields(body, self._run.vocabulary)

    def _true_status(self, status: int, body: bytes) -> int:
        if status == 304:
            raise not_ready("FastDeploy's weights are not in place")
        # FastDeploy answers 500 to a bad request too, which the router would try on other pods.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, TypeError, KeyError):
            if status == 500 and msgspec.json.decode(body)["error"]["type"] in _CLIENTS_FAULT:
                return 400
        return status

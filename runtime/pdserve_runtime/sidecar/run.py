"""One run of FastDeploy's container, from its first process to its end."""

import asyncio
import json
import os
from typing import NoReturn

import aiohttp

from pdserve_runtime.checkpoint.sampling import digest
from pdserve_runtime.contract import (
    ENGINE_EXITED,
    POD_IP_ENV,
    CacheStatus,
    PodConfig,
    PushAddress,
)
from pdserve_runtime.contract.fastdeploy import FASTDEPLOY_BLOCK_SIZE, FastDeploySettings
from pdserve_runtime.errors import FatalError, ungrouped
from pdserve_runtime.sidecar.fastdeploy import checkpoint
from pdserve_runtime.sidecar.fastdeploy.cache_signal import signal_path, why_not_set
from pdserve_runtime.sidecar.processes import Process, find_messagers
from pdserve_runtime.sidecar.state import SidecarState

LOOK_SECONDS = 0.1  # nothing announces a write to shared memory, or a stranger's exit
_HEALTH_EVERY_SECONDS = 0.5
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(10)  # a busy server answers late
_HEALTH_MEANINGS = {304: "its weights are not in place", 404: "its worker's heartbeat is old"}


class Run:
    def __init__(
        self, config: PodConfig, settings: FastDeploySettings, state: SidecarState, server: Process
    ) -> None:
        self._config, self._settings, self._state, self._server = config, settings, state, server
        self._started = server.start_time  # read once, since the clock may be set later
        self._messagers: dict[int, Process] = {}
        self._cache: CacheStatus | None = None  # what to report once it is ready
        self._unhealthy: str | None = "its API does not answer yet"

    async def watch(self, http: aiohttp.ClientSession) -> NoReturn:
        """Ends with the cause of its failure."""
        if (uid := self._server.uid) not in (None, os.getuid()):
            advice = "set runAsUser for the pod, not for one container"
            message = f"FastDeploy runs as user {uid} and the supervisor as {os.getuid()}; {advice}"
            raise FatalError("UserMismatch", message)
        with ungrouped():
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._state.enforce_startup_deadline())
                tasks.create_task(self._read_checkpoint())
                tasks.create_task(self._ask_health(http))
                while True:
                    self._look()
                    await asyncio.sleep(LOOK_SECONDS)

    def _look(self) -> None:
        dead = [rank for rank, messager in self._messagers.items() if not messager.alive]
        if not self._server.alive:  # asked second, since the messagers end with it
            raise FatalError(ENGINE_EXITED, f"FastDeploy ended at the stage '{self._state.stage}'")
        if dead:
            raise FatalError("CacheMessagerDied", f"the cache messager of rank {dead[0]} ended")
        stages = {
            "supervisor": None if self._cache else "reading the checkpoint",
            "cache": self._why_no_cache(),
            "FastDeploy": self._unhealthy,
        }
        waiting = {who: what for who, what in stages.items() if what}
        self._state.observed(waiting, None if stages["cache"] else self._cache)

    def _why_no_cache(self) -> str | None:
        port, ranks = self._settings.ports.engine_queue, self._settings.ranks
        if len(self._messagers) < ranks:
            self._messagers = find_messagers(port, self._server) | self._messagers
        if unset := why_not_set(signal_path(port), ranks, self._started):
            return unset
        missing = [str(rank) for rank in range(ranks) if rank not in self._messagers]
        return f"no cache messager runs for rank {', '.join(missing)}" if missing else None

    async def _ask_health(self, http: aiohttp.ClientSession) -> NoReturn:
        url = f"http://127.0.0.1:{self._settings.ports.api}/health"
        while True:
            try:
                async with http.get(url, timeout=_HEALTH_TIMEOUT, allow_redirects=False) as answer:
                    code = answer.status
            except (aiohttp.ClientError, TimeoutError):
                self._unhealthy = "its API does not answer yet"
            else:
                meaning = _HEALTH_MEANINGS.get(code, "it is not healthy")
                self._unhealthy = None if code == 200 else f"{meaning} (/health answers {code})"
            await asyncio.sleep(_HEALTH_EVERY_SECONDS)

    async def _read_checkpoint(self) -> None:
        settings = self._settings
        identity = await asyncio.to_thread(checkpoint.identity, self._config, settings)
        self._cache = CacheStatus(
            incarnation=self._state.incarnation,
            fingerprint=digest([json.dumps(identity).encode()]),
            identity=identity,
            dtype=identity["cache.dtype"],
            block_size=FASTDEPLOY_BLOCK_SIZE,
            transport="rdma",
            push_address=PushAddress(
                host=os.environ.get(POD_IP_ENV, "127.0.0.1"),
                connector_port=settings.ports.connector,
                rdma_ports=settings.rdma_ports,
            ),
        )

"""One run of a stock engine's container, from its first process to its end."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import NoReturn

import aiohttp

from pdserve_runtime.contract import ENGINE_EXITED, CacheStatus
from pdserve_runtime.errors import FatalError, ungrouped
from pdserve_runtime.sidecar.processes import Process
from pdserve_runtime.sidecar.state import SidecarState

LOOK_SECONDS = 0.1  # a write to shared memory, or the exit of another's child, must be polled for
_HEALTH_EVERY_SECONDS = 0.5
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(10)  # a busy server answers late
_NO_ANSWER = "its API does not answer yet"


class EngineRun(ABC):
    _health_meanings: Mapping[int, str]  # by the status code of /health

    def __init__(self, state: SidecarState, server: Process) -> None:
        self._state, self._server = state, server
        self._cache: CacheStatus | None = None
        self._has_served = False
        self._unhealthy: str | None = _NO_ANSWER

    async def watch(
        self, http: aiohttp.ClientSession, api: str, before_serving: Callable[[], Awaitable[None]]
    ) -> NoReturn:
        """Keeps the pod's state up to date, and raises a FatalError when the run fails."""
        if (uid := self._server.uid) not in (None, os.getuid()):
            users = f"{self._state.title} runs as user {uid} and the supervisor as {os.getuid()}"
            advice = "set runAsUser for the pod, not for one container"
            raise FatalError("UserMismatch", f"{users}; {advice}")
        with ungrouped():
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._state.enforce_startup_deadline())
                tasks.create_task(asyncio.to_thread(self._read_checkpoint))
                tasks.create_task(self._ask_health(http, f"{api}/health"))
                while True:
                    waiting = self._look()
                    if not (waiting or self._has_served):
                        await asyncio.to_thread(self._confirm_checkpoint)
                        await before_serving()
                        self._has_served = True
                    # A cache that is reported gets a canary, which an engine fails as it starts.
                    usable = self._has_served and "cache" not in waiting
                    self._state.observed(waiting, self._cache if usable else None)
                    await asyncio.sleep(LOOK_SECONDS)

    @abstractmethod
    def _read_checkpoint(self) -> None:
        """Sets `_cache`. It runs on a thread of its own, since a disk may be slow."""

    @abstractmethod
    def _checkpoint_stage(self) -> str:
        """How far `_read_checkpoint` has come."""

    @abstractmethod
    def _confirm_checkpoint(self) -> None:
        """Raises a FatalError if the engine may have loaded other bytes than `_cache` names."""

    @abstractmethod
    def _why_no_cache(self) -> str | None: ...

    @abstractmethod
    def _lost_helper(self) -> FatalError | None:
        """The failure, if a process that the engine's server depends on has ended."""

    def _look(self) -> dict[str, str]:
        """What each part that is not ready is waiting for."""
        title, lost = self._state.title, self._lost_helper()
        if not self._server.alive:  # checked after the helpers, since the server's end ends them
            raise FatalError(ENGINE_EXITED, f"{title} ended at the stage '{self._state.stage}'")
        if lost:
            raise lost
        stages = {
            "supervisor": None if self._cache else self._checkpoint_stage(),
            "cache": self._why_no_cache(),
            title: self._unhealthy,
        }
        return {who: what for who, what in stages.items() if what}

    async def _ask_health(self, http: aiohttp.ClientSession, url: str) -> NoReturn:
        while True:
            try:
                async with http.get(url, timeout=_HEALTH_TIMEOUT, allow_redirects=False) as answer:
                    code = answer.status
            except (aiohttp.ClientError, TimeoutError):
                self._unhealthy = _NO_ANSWER
            else:
                meaning = self._health_meanings.get(code, "it is not healthy")
                self._unhealthy = None if code == 200 else f"{meaning} (/health answers {code})"
            await asyncio.sleep(_HEALTH_EVERY_SECONDS)

"""One follower per model pod, which sets the gate without waiting for a reconcile."""

import asyncio
import logging
from collections.abc import Iterable

import aiohttp

from pdserve_operator.kube import ApiError, Kube, timestamp
from pdserve_operator.objects import Key, Object, name_of, uid_of
from pdserve_operator.readiness import gate
from pdserve_operator.readiness.polling import reports
from pdserve_runtime.contract import HTTP_PORT, PodStatus

log = logging.getLogger(__name__)

_WRITE_RETRY_SECONDS = 1


class GateKeeper:
    def __init__(self, kube: Kube, session: aiohttp.ClientSession) -> None:
        self._kube = kube
        self._session = session
        self._tasks = asyncio.TaskGroup()
        self._followers: dict[Key, dict[str, _Follower]] = {}

    async def run(self) -> None:
        """Holds the followers' tasks, so that a bug in one is not a gate that silently sticks."""
        async with self._tasks:
            await asyncio.Future()

    def follow(self, key: Key, pods: Iterable[Object]) -> None:
        """Follow exactly these pods of one deployment. `run` must have started."""
        before, followers = self._followers.pop(key, {}), {}
        for pod in filter(gate.has_gate, pods):
            follower = before.pop(uid_of(pod), None)
            if follower is None:
                follower = _Follower(self._kube, self._session, self._tasks, pod)
            follower.observe(pod)
            followers[uid_of(pod)] = follower
        for gone in before.values():
            gone.stop()
        if followers:
            self._followers[key] = followers


class _Follower:
    def __init__(
        self, kube: Kube, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup, pod: Object
    ) -> None:
        self._kube = kube
        self._session = session
        self._tasks = tasks
        self._pod = pod
        self._instance: gate.Instance | None = None
        self._report: PodStatus | gate.Unreachable | None = None
        self._changed = asyncio.Event()
        self._poller: asyncio.Task[None] | None = None
        self._writer = tasks.create_task(self._write())

    def observe(self, pod: Object) -> None:
        # A list that began before our last write would make that write look undone.
        if _version(pod) < _version(self._pod):
            return
        self._pod = pod
        instance = gate.running_instance(pod)
        if instance != self._instance:
            self._stop_polling()
            self._instance, self._report = instance, None
            if instance:
                self._poller = self._tasks.create_task(self._poll(instance))
        self._changed.set()

    def stop(self) -> None:
        self._stop_polling()
        self._writer.cancel()

    def _stop_polling(self) -> None:
        if self._poller:
            self._poller.cancel()

    async def _poll(self, instance: gate.Instance) -> None:
        async for report in reports(self._session, instance.address, HTTP_PORT):
            self._report = report
            self._changed.set()

    async def _write(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            wanted = gate.wanted_gate(self._pod, self._report)
            if wanted is None or wanted == gate.current_gate(self._pod):
                continue
            condition = gate.as_condition(wanted, self._pod, timestamp())
            try:
                self.observe(await self._kube.set_pod_condition(self._pod, condition))
            except ApiError as error:
                log.warning("cannot set the gate of pod %s: %s", name_of(self._pod), error)
                await asyncio.sleep(_WRITE_RETRY_SECONDS)
                self._changed.set()


def _version(pod: Object) -> int:
    return int(pod["metadata"]["resourceVersion"])

"""Follows each model pod, and sets its gates without waiting for a reconcile."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable
from datetime import UTC, datetime

import aiohttp

from pdserve_operator.api.names import CACHE_READY_GATE, TRANSFER_GATE
from pdserve_operator.kube.client import ApiError, Kube, timestamp
from pdserve_operator.objects import Key, Object, name_of, uid_of, version_of
from pdserve_operator.readiness import gate
from pdserve_operator.readiness.calls import reports
from pdserve_operator.readiness.canary import Canaries
from pdserve_operator.readiness.transfer_gate import FollowedPod, wanted_transfer_gate
from pdserve_runtime.contract import HTTP_PORT

log = logging.getLogger(__name__)

_WRITE_RETRY_SECONDS = 1
_WRITES_AT_ONCE = 8  # each write needs a connection to the API server


class GateKeeper:
    def __init__(self, kube: Kube, session: aiohttp.ClientSession) -> None:
        self._kube = kube
        self._session = session
        self._tasks = asyncio.TaskGroup()
        self._writing = asyncio.Semaphore(_WRITES_AT_ONCE)
        self._groups: dict[Key, _Group] = {}

    async def run(self) -> None:
        """Owns the followers' tasks, so that a bug ends the operator and leaves no gate stuck."""
        async with self._tasks:
            await asyncio.Future()

    def follow(self, key: Key, pods: Iterable[Object]) -> None:
        """Follow exactly these pods of one deployment. `run` must have started."""
        group = self._groups.pop(key, None) or _Group(self._session, self._tasks, self._write)
        group.follow(filter(gate.has_gate, pods))
        if group.followers:
            self._groups[key] = group

    async def _write(self, follower: "_Follower") -> None:
        """Writes until the pod's gates are as wanted. What is wanted may change meanwhile."""
        while True:
            try:
                async with self._writing:
                    if not (conditions := follower.changes()):
                        return
                    follower.observe(await self._kube.set_pod_conditions(follower.pod, conditions))
            except ApiError as error:
                log.warning("cannot set the gates of pod %s: %s", name_of(follower.pod), error)
                await asyncio.sleep(_WRITE_RETRY_SECONDS)


class _Group:
    """The pods of one deployment. A change in one can move the transfer gate of any other."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
        write: Callable[["_Follower"], Coroutine[None, None, None]],
    ) -> None:
        self._session, self._tasks, self._write = session, tasks, write
        self._canaries = Canaries(session, tasks, self._decide)
        self.followers: dict[str, _Follower] = {}

    def follow(self, pods: Iterable[Object]) -> None:
        before, self.followers = self.followers, {}
        for pod in pods:
            follower = before.pop(uid_of(pod), None) or _Follower(pod)
            self.followers[uid_of(pod)] = follower
            follower.observe(pod)
        for gone in before.values():
            gone.stop()
        self._decide()

    def _decide(self) -> None:
        for follower in self.followers.values():
            if follower.instance and follower.poller is None:
                follower.poller = self._tasks.create_task(self._poll(follower, follower.instance))
        group = [FollowedPod(follower.pod, follower.report) for follower in self.followers.values()]
        self._canaries.start_due(group)
        outcomes, now = self._canaries.outcomes, datetime.now(UTC)
        for follower, followed in zip(self.followers.values(), group, strict=True):
            follower.wanted = {
                CACHE_READY_GATE: gate.wanted_gate(followed.pod, followed.report),
                TRANSFER_GATE: wanted_transfer_gate(followed, group, outcomes, now),
            }
            if follower.changes() and (follower.writer is None or follower.writer.done()):
                follower.writer = self._tasks.create_task(self._write(follower))

    async def _poll(self, follower: "_Follower", instance: gate.Instance) -> None:
        async for report in reports(self._session, instance.address, HTTP_PORT):
            follower.report = report
            self._decide()


class _Follower:
    def __init__(self, pod: Object) -> None:
        self.pod = pod
        self.instance: gate.Instance | None = None
        self.report: gate.LastStatus = None
        self.wanted: dict[str, gate.Gate | None] = {}
        self.poller: asyncio.Task[None] | None = None
        self.writer: asyncio.Task[None] | None = None

    def observe(self, pod: Object) -> None:
        # A read that began before our last write would make that write look undone.
        if version_of(pod) < version_of(self.pod):
            return
        self.pod = pod
        if (instance := gate.running_instance(pod)) != self.instance:
            if self.poller:
                self.poller.cancel()
            # The wanted gates were for the previous container, so they must not be written.
            self.instance, self.report, self.poller, self.wanted = instance, None, None, {}

    def changes(self) -> list[Object]:
        return [
            gate.as_condition(wanted, self.pod, timestamp(), name)
            for name, wanted in self.wanted.items()
            if wanted and wanted != gate.current_gate(self.pod, name)
        ]

    def stop(self) -> None:
        for task in filter(None, (self.poller, self.writer)):
            task.cancel()

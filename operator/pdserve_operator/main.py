"""The operator's process: watches and a periodic list feed the queue, which runs reconciles."""

import asyncio
import logging
import time

import aiohttp

from pdserve_operator.api import Defaults
from pdserve_operator.api.names import KIND
from pdserve_operator.children import Blocked
from pdserve_operator.kube import ApiError, Kube, StartError, connect
from pdserve_operator.objects import Key, name_of
from pdserve_operator.queue import WorkQueue
from pdserve_operator.readiness import GateKeeper
from pdserve_operator.reconcile import Reconciler
from pdserve_operator.watches import watch

log = logging.getLogger(__name__)

WORKERS = 8
RESYNC_SECONDS = 30
CRD_WAIT_SECONDS = 30


async def run(defaults: Defaults, *, health_port: int) -> None:
    # One long poll per model pod, so the pool has no limit.
    async with (
        connect() as kube,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as pods,
    ):
        await _wait_for_crd(kube)
        gates = GateKeeper(kube, pods)
        reconciler = Reconciler(kube, gates, defaults)
        queue = WorkQueue(reconciler.reconcile, expected=(ApiError, Blocked))
        jobs = gates.run(), queue.run(WORKERS), _resync(kube, queue, reconciler)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]

            def stop() -> None:
                for task in tasks:
                    task.cancel()

            await watch(queue.add_soon, on_stop=stop, health_port=health_port)
            stop()  # kopf skips its clean-up if it is stopped while starting


async def _wait_for_crd(kube: Kube) -> None:
    """kopf looks for the CRD once, and the chart creates it at the same time as this pod."""
    deadline = time.monotonic() + CRD_WAIT_SECONDS
    while True:
        try:
            await kube.find(KIND)
            return
        except ApiError as error:
            if time.monotonic() > deadline:
                hint = "; is the CRD installed?" if error.code == 404 else ""
                raise StartError(f"cannot list {KIND}s: {error}{hint}") from error
            await asyncio.sleep(0.5)


async def _resync(kube: Kube, queue: WorkQueue, reconciler: Reconciler) -> None:
    """Queue everything now and then, so that a lost event costs time and not correctness."""
    while True:
        await asyncio.sleep(RESYNC_SECONDS)
        try:
            found = await kube.find(KIND)
        except ApiError as error:
            log.warning("cannot list %ss: %s", KIND, error)
            continue
        listed = {Key(obj["metadata"]["namespace"], name_of(obj)) for obj in found}
        for key in listed.union(reconciler.known):
            queue.add(key)

"""Asks the routers which pods they know. A Ready pod serves nobody until they do."""

import asyncio
from collections.abc import Sequence

import aiohttp

from pdserve_operator.fleet.sets import PodSet, is_ready
from pdserve_operator.objects import Object, name_of
from pdserve_operator.readiness.calls import call, url_of
from pdserve_operator.readiness.gate import Unreachable
from pdserve_runtime.contract import ADMIN_PORT, RouterStatus


async def unrouted_pods(
    session: aiohttp.ClientSession, pods: Sequence[Object], sets: Sequence[PodSet]
) -> dict[str, str]:
    """The names of those `pods` that some Ready router does not know, each with the reason."""
    routers = [pod for s in sets if s.role == "router" for pod in s.pods if is_ready(pod) and pods]
    answers = await asyncio.gather(
        *(call(session, url_of(router, ADMIN_PORT, "/status"), RouterStatus) for router in routers)
    )
    found = {}
    for router, answer in zip(routers, answers, strict=True):
        if isinstance(answer, Unreachable):
            cause = f"cannot ask router {name_of(router)} which pods it knows: {answer.cause}"
            return {name_of(pod): cause for pod in pods}
        known = {address.rpartition(":")[0].strip("[]") for address in answer.pods}
        for pod in pods:
            if known.isdisjoint(entry["ip"] for entry in pod["status"].get("podIPs", [])):
                found[name_of(pod)] = f"router {name_of(router)} does not know {name_of(pod)} yet"
    return found

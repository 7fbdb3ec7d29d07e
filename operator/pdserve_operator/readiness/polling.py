"""Follows a pod's /status by long polls, so that a change arrives in one round trip."""

import asyncio
from collections.abc import AsyncIterator

import aiohttp
from yarl import URL

from pdserve_operator.readiness.calls import call
from pdserve_operator.readiness.gate import Unreachable
from pdserve_runtime.contract import MAX_STATUS_WAIT_SECONDS, PodStatus

_FIRST_RETRY_SECONDS = 0.05
_MAX_RETRY_SECONDS = 1.0


async def reports(
    session: aiohttp.ClientSession, host: str, port: int
) -> AsyncIterator[PodStatus | Unreachable]:
    url = URL.build(scheme="http", host=host, port=port, path="/status")
    version, pause = None, _FIRST_RETRY_SECONDS
    while True:
        report = await _poll(session, url, version)
        yield report
        if isinstance(report, PodStatus) and report.version != version:
            version, pause = report.version, _FIRST_RETRY_SECONDS
        elif isinstance(report, PodStatus):
            await asyncio.sleep(_FIRST_RETRY_SECONDS)  # never spin on a pod that does not wait
        else:
            await asyncio.sleep(pause)
            version, pause = None, min(1.5 * pause, _MAX_RETRY_SECONDS)


async def _poll(
    session: aiohttp.ClientSession, url: URL, after: str | None
) -> PodStatus | Unreachable:
    if after is None:
        return await call(session, url, PodStatus)
    url = url.with_query(after=after, wait=MAX_STATUS_WAIT_SECONDS)
    return await call(session, url, PodStatus, takes=MAX_STATUS_WAIT_SECONDS)

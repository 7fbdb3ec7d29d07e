"""Follows a pod's /status by long polls, so that a change arrives in one round trip."""

import asyncio
from collections.abc import AsyncIterator

import aiohttp
from pydantic import ValidationError
from yarl import URL

from pdserve_operator.readiness.gate import Unreachable
from pdserve_runtime.contract import MAX_STATUS_WAIT_SECONDS, PodStatus

_ANSWER_SECONDS = 5
_FIRST_RETRY_SECONDS = 0.05
_MAX_RETRY_SECONDS = 1.0
_MAX_BYTES = 64 * 1024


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
    wait = MAX_STATUS_WAIT_SECONDS if after else 0
    timeout = aiohttp.ClientTimeout(total=wait + _ANSWER_SECONDS, connect=_ANSWER_SECONDS)
    query = {"after": after, "wait": str(wait)} if after else {}
    # The pod runs an image of the user's choosing: follow no redirect, and read no endless body.
    try:
        async with session.get(url, params=query, timeout=timeout, allow_redirects=False) as answer:
            if answer.status != 200:
                return Unreachable(f"it answered {answer.status}")
            body = b""
            async for chunk in answer.content.iter_any():
                body += chunk
                if len(body) > _MAX_BYTES:
                    return Unreachable(f"its answer is over {_MAX_BYTES} bytes")
            return PodStatus.model_validate_json(body)
    except TimeoutError:
        return Unreachable(f"no answer on port {url.port}; does a NetworkPolicy block it?")
    except aiohttp.ClientError:
        return Unreachable(f"no connection on port {url.port}")
    except ValidationError:
        return Unreachable("its answer is not a pdserve status")

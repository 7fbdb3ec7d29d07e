"""A leg is one request to one pod. This module sends it, and names the ways in which it fails."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from pdserve_runtime.router.pods import Pod
from pdserve_runtime.web.bodies import Json
from pdserve_runtime.web.errors import REFUSAL_CODES, HttpError
from pdserve_runtime.web.resume import STREAM_LOST

# The read timeout is long, since a pod sends nothing of a whole answer until it has finished.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=1800)


class LegError(Exception):
    def __init__(self, error: HttpError) -> None:
        super().__init__(error.for_log)
        self.error = error
        self.suspects: list[Pod] = []  # the leg's own pod, then any other that may be at fault


class RefusedError(LegError):
    """The pod did not start on the request, so the request did no harm and its lease is unused."""


class BusyError(RefusedError):
    """The pod is full. Waiting for it would only move its queue into the router."""


class PodKeyError(RefusedError):
    """The pod and this router have different keys, as for a while after their Secret changes."""


class UnfitError(LegError):
    """The pod will never take this stream over, though another may."""


class LostError(LegError):
    """The pod failed while it had the request, perhaps because of it."""


class _Problem(msgspec.Struct):
    message: str
    code: str | int | None = None  # some engines repeat the status here


class _ErrorBody(msgspec.Struct):
    error: _Problem


def pod_error(status: int, body: bytes) -> HttpError:
    try:
        problem = msgspec.json.decode(body, type=_ErrorBody).error
    except (msgspec.DecodeError, UnicodeDecodeError):
        problem = _Problem(f"a model pod answered {status}")
    known = problem.code in (*REFUSAL_CODES, "cannot_resume", STREAM_LOST)
    summary = problem.message if known else "the pod reported an error"  # others may quote a prompt
    code = problem.code if isinstance(problem.code, str) else None
    return HttpError(status, problem.message, code=code, for_log=f"{summary} ({status})")


@asynccontextmanager
async def post(
    http: aiohttp.ClientSession, pod: Pod, path: str, body: Json, headers: dict[str, str]
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Yields an answer below 500. Any failure of the pod, also within the block, is a LegError."""
    if not pod.serving:
        raise RefusedError(HttpError(503, "the pod is no longer ready"))
    data = aiohttp.BytesPayload(msgspec.json.encode(body), content_type="application/json")
    url = f"http://{pod.address}{path}"
    try:
        async with (
            pod.while_alive(),
            http.post(url, data=data, headers=headers, timeout=_TIMEOUT) as answer,
        ):
            if answer.status == 401:  # the client's key is not at fault, so it must not get this
                raise PodKeyError(HttpError(503, "a model pod refuses this router's pod key"))
            if answer.status == 429:
                raise BusyError(pod_error(answer.status, await answer.read()))
            if answer.status >= 500:
                error = pod_error(answer.status, await answer.read())
                raise RefusedError(error) if error.code in REFUSAL_CODES else LostError(error)
            yield answer
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        broken = HttpError(502, f"the connection to a model pod failed ({type(error).__name__})")
        unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        raise (RefusedError if unsent else LostError)(broken) from error

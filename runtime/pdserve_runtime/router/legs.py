"""A leg is one request to one pod. This module sends it, and names the ways in which it fails."""

import errno
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from pdserve_runtime.router.pods import Pod
from pdserve_runtime.web.bodies import Json
from pdserve_runtime.web.connections import out_of_files
from pdserve_runtime.web.errors import (
    ENGINE_FAILED,
    REFUSAL_CODES,
    SLOW_READER,
    HttpError,
    refusal_for_log,
)
from pdserve_runtime.web.links import UNREACHED_HEADER
from pdserve_runtime.web.places import HELD_HEADER, PLACE_HEADER, PLACES_ROUTE
from pdserve_runtime.web.record import cause_in
from pdserve_runtime.web.resume import STREAM_LOST

# The read timeout is long, since a pod sends nothing of a whole answer until it has finished.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=1800)
# Only our own pods give these codes, with messages that quote no prompt.
_LOGGED_CODES = (
    *(*REFUSAL_CODES, STREAM_LOST, SLOW_READER, ENGINE_FAILED),
    *("cannot_resume", "overloaded"),
)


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


class SlowReaderError(LegError):
    """The pod let the answer go because the client was far behind. No pod is at fault."""


class _Problem(msgspec.Struct):
    message: str
    param: object = None
    code: str | int | None = None  # some engines repeat the status here


class _ErrorBody(msgspec.Struct):
    error: _Problem


def pod_error(status: int, body: bytes, headers: Mapping[str, str] | None = None) -> HttpError:
    try:
        problem = msgspec.json.decode(body, type=_ErrorBody).error
    except (msgspec.DecodeError, UnicodeDecodeError):
        problem = _Problem(f"a model pod answered {status}")
    summary = cause_in(headers or {}) or _summary(status, problem)
    code = problem.code if isinstance(problem.code, str) else None
    return HttpError(status, problem.message, code=code, for_log=f"{summary} ({status})")


def _summary(status: int, problem: _Problem) -> str:
    if problem.code in _LOGGED_CODES:
        return problem.message
    return "the pod reported an error" if status >= 500 else refusal_for_log(problem.param, None)


@asynccontextmanager
async def post(
    http: aiohttp.ClientSession, pod: Pod, path: str, body: Json, headers: dict[str, str]
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Yields an answer below 500. Any failure of the pod, also within the block, is a LegError."""
    if not (pod.serving or PLACE_HEADER in headers):  # a draining pod honours the places it gave
        raise RefusedError(HttpError(503, "the pod is no longer ready"))
    data = aiohttp.BytesPayload(msgspec.json.encode(body), content_type="application/json")
    url = f"http://{pod.address}{path}"
    async with (
        _connected(pod, LostError),
        http.post(url, data=data, headers=headers, timeout=_TIMEOUT) as answer,
    ):
        await _check(pod, answer, LostError)
        yield answer


async def take_place(
    http: aiohttp.ClientSession, pod: Pod, name: str, sequences: int, headers: dict[str, str]
) -> aiohttp.ClientResponse:
    """Returns once the place has its turn. Closing the answer gives the place up."""
    url = f"http://{pod.address}{PLACES_ROUTE}/{name}?sequences={sequences}"
    async with _connected(pod, RefusedError):
        answer = await http.put(url, headers=headers, timeout=_TIMEOUT)
        await _check(pod, answer, RefusedError)
        if answer.status != 200:
            raise RefusedError(pod_error(502, await answer.read(), answer.headers))
    return answer


@asynccontextmanager
async def _connected(pod: Pod, loss: type[LegError]) -> AsyncIterator[None]:
    try:
        async with pod.while_alive():
            yield
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            raise out_of_files() from error  # the router's own limit, which no other pod would mend
        broken = HttpError(502, f"the connection to a model pod failed ({type(error).__name__})")
        unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
        raise (RefusedError if unsent else loss)(broken) from error


async def _check(pod: Pod, answer: aiohttp.ClientResponse, loss: type[LegError]) -> None:
    pod.held = int(answer.headers.get(HELD_HEADER, 0))
    pod.broken_links.adopt(answer.headers.get(UNREACHED_HEADER, ""))
    if answer.status in (401, 429) or answer.status >= 500:
        error = pod_error(answer.status, await answer.read(), answer.headers)
        if answer.status == 401:  # the client's key is not at fault, so it must not get this
            raise PodKeyError(HttpError(503, "a model pod refuses this router's pod key"))
        if answer.status == 429:
            pod.found_full()
            raise BusyError(error)
        raise RefusedError(error) if error.code in REFUSAL_CODES else loss(error)

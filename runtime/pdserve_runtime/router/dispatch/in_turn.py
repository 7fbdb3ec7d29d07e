"""Dispatch in turn: prefill grants a lease, and then decode pulls it."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
import msgspec
from aiohttp import web

from pdserve_runtime.router.dispatch.streams import Transcript
from pdserve_runtime.router.legs import (
    BusyError,
    Json,
    LegError,
    RefusedError,
    UnfitError,
    pod_error,
)
from pdserve_runtime.router.pairing import Route, choose_prefill, choose_route
from pdserve_runtime.router.pods import Identity, Pod
from pdserve_runtime.router.request import RoutedRequest
from pdserve_runtime.web import resume
from pdserve_runtime.web.handoff import LEASES_ROUTE, TRANSFER_FIELD, TransferParams

_RELEASE_TIMEOUT = aiohttp.ClientTimeout(10)


class _Granted(msgspec.Struct):
    params: Json | None = msgspec.field(name=TRANSFER_FIELD)


@dataclass
class LeaseRequest:
    pod: Pod
    identity: Identity
    name: str = field(default_factory=lambda: secrets.token_hex(16))
    params: Json | None = None  # for the decode pod

    def ask(self, body: Json) -> Json:
        params = TransferParams(
            do_remote_decode=True, do_remote_prefill=False, lease_name=self.name
        )
        limits = {"max_tokens": 1, "max_completion_tokens": None, "min_tokens": None}
        return body | limits | {"stream": False, TRANSFER_FIELD: params}

    def granted(self, answer: bytes) -> None:
        self.params = msgspec.json.decode(answer, type=_Granted).params


class Releases:
    """In the background, since a request's own task may have been cancelled."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        self.pending: set[asyncio.Task[None]] = set()

    def start(self, lease: LeaseRequest) -> None:
        task = asyncio.create_task(self._release(lease))
        self.pending.add(task)
        task.add_done_callback(self.pending.discard)

    async def _release(self, lease: LeaseRequest) -> None:
        url = f"http://{lease.pod.address}{LEASES_ROUTE}/{lease.name}"
        with suppress(aiohttp.ClientError, TimeoutError):  # then the lease expires
            (await self._http.delete(url, timeout=_RELEASE_TIMEOUT)).release()


class InTurnDispatch:
    def __init__(self, routed: RoutedRequest, releases: Releases, *, hand_off: bool) -> None:
        self._routed, self._releases, self._hand_off = routed, releases, hand_off
        self._transcript = Transcript()
        self._lease: LeaseRequest | None = None  # until a decode pod has taken it

    def reusable_route(self) -> Route | None:
        if self._lease:
            peers = [pod for pod in self._routed.allowed() if pod.identity == self._lease.identity]
            if route := choose_route(peers, self._routed.hashes, hand_off=False):
                return route
            self.close()
        return None

    async def attempt(self, route: Route) -> web.StreamResponse:
        try:
            return await self._attempt(route)
        except LegError as failure:
            if self._transcript.complete:
                return await self._routed.reply.end()
            if not isinstance(failure, RefusedError):
                self.close()  # the lease may be spent
            raise

    def close(self) -> None:
        if self._lease:
            self._releases.start(self._lease)
            self._lease = None

    async def _attempt(self, route: Route) -> web.StreamResponse:
        routed = self._routed
        # Read now: by the end of a long prefill, another pod may have the address.
        pod, identity, incarnation = route.decode, route.decode.identity, route.decode.incarnation
        resuming = routed.reply.begun
        extra: Json = {}
        if resuming:
            routed.body.pop("model", None)  # the same weights may have a new name by now
            extra[resume.RESUME_FIELD] = self._transcript.resume()
        if self._hand_off and not self._lease and (bad := await self._prefill(route, identity)):
            return bad
        if self._lease:
            extra[TRANSFER_FIELD] = self._lease.params

        async with self._post(pod, incarnation, routed.body | extra) as answer:
            if answer.status == 200:
                self._lease, routed.fingerprint = None, identity.fingerprint
            if resuming:
                routed.count("resumes", f"carried on at {pod.address}")
            self._transcript.begin_leg(answer.headers.get(resume.ORIGIN_HEADER, ""))
            return await routed.reply.relay(answer, self._transcript)

    async def _prefill(self, route: Route, identity: Identity) -> web.StreamResponse | None:
        """Gets a lease if any pod can give one. Returns the answer to a bad request."""
        routed, pod = self._routed, route.prefill
        if pod is None:  # not logged, since a deployment may have no prefill pods at all
            routed.counters["recomputes"] += 1
        while pod:
            lease = self._lease = LeaseRequest(pod, identity)
            try:
                with pod.busy():
                    async with self._post(pod, pod.incarnation, lease.ask(routed.body)) as answer:
                        if answer.status != 200:
                            return await routed.reply.whole(answer)
                        lease.granted(await answer.read())
                        return None
            except LegError as failure:
                routed.log(f"lost prefill pod {pod.address}: {failure}")
                self.close()
                routed.retries.prefill_failed(pod, failure)
                busy = failure.error if isinstance(failure, BusyError) else None
            if pod := choose_prefill(routed.allowed(), identity, routed.hashes):
                routed.count("prefill_retries", f"trying prefill pod {pod.address}")
            elif busy:  # an overload of prompts must not spill onto the pods that stream
                raise busy
            else:
                routed.count("recomputes", f"{route.decode.address} computes the prompt itself")
        return None

    @asynccontextmanager
    async def _post(
        self, pod: Pod, incarnation: str, body: Json
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._routed.post(pod, incarnation, body, {resume.NOTES_HEADER: "1"}) as answer:
            # Once one pod has taken the request, another's 4xx is not the client's fault.
            if self._routed.reply.begun and answer.status != 200:
                raise UnfitError(pod_error(answer.status, await answer.read()))
            yield answer

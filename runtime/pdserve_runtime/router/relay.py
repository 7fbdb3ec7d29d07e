"""Carries one request through a prefill and a decode pod, and through others if those fail."""

import logging
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from pdserve_runtime.contract import RouterConfig
from pdserve_runtime.router.attempts import REST_SECONDS, Attempts
from pdserve_runtime.router.leases import Lease, Releases
from pdserve_runtime.router.legs import Json, LegError, RefusedError, UnfitError, pod_error, post
from pdserve_runtime.router.models import Models
from pdserve_runtime.router.pairing import Route, choose_prefill, choose_route
from pdserve_runtime.router.pods import Identity, Pod, Pods
from pdserve_runtime.router.prefixes import prefix_hashes, prompt_chars
from pdserve_runtime.router.reply import Reply
from pdserve_runtime.server import handoff, resume
from pdserve_runtime.server.errors import ApiError
from pdserve_runtime.server.service import INCARNATION_HEADER, read_body

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Relay:
    """What all requests share."""

    config: RouterConfig
    pods: Pods
    models: Models
    http: aiohttp.ClientSession
    releases: Releases
    counters: Counter[str] = field(default_factory=Counter)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request)
        self.models.check(body.get("model"))
        for internal in (handoff.FIELD, resume.FIELD):  # a client must not choose whom a pod dials
            body.pop(internal, None)
        return await _Trip(self, request, body).run()


class _Trip:
    def __init__(self, relay: Relay, request: web.Request, body: Json) -> None:
        self._relay, self._path, self._body = relay, request.path, body
        self._id = request.headers.get("X-Request-Id") or uuid.uuid4().hex
        self._headers = {"X-Request-Id": self._id}
        self._reply = Reply(request, self._headers)
        self._hashes = prefix_hashes(body)
        self._hand_off = prompt_chars(body) >= relay.config.min_handoff_chars
        self._attempts = Attempts()
        self._lease: Lease | None = None  # until a decode pod has taken it
        self._fingerprint = ""  # of the last decode pod that answered

    async def run(self) -> web.StreamResponse:
        try:
            while True:
                route = await self._find_route()
                try:
                    with route.decode.busy():
                        return await self._attempt(route)
                except LegError as failure:
                    self._log(f"lost decode pod {route.decode.address}: {failure}")
                    if self._reply.transcript.complete:
                        return await self._reply.end()
                    if not isinstance(failure, RefusedError):
                        self._release()  # it may be spent
                    self._attempts.decode_failed(route.decode, failure, time.monotonic())
        except ApiError as error:
            self._count("failures", f"failed: {error}")
            return await self._reply.fail(error)
        finally:
            self._release()

    async def _find_route(self) -> Route:
        while True:
            pods = self._allowed()
            if self._lease:
                peers = [pod for pod in pods if pod.identity == self._lease.identity]
                if route := choose_route(peers, self._hashes, hand_off=False):
                    return route
                self._release()
            if route := choose_route(pods, self._hashes, hand_off=self._hand_off):
                return route
            left = (self._attempts.deadline or self._relay.pods.gap_ends) - time.monotonic()
            if left <= 0:
                raise self._attempts.error
            await self._relay.pods.changed(min(left, REST_SECONDS))

    def _allowed(self) -> list[Pod]:
        if self._reply.begun:
            serving = self._relay.pods.serving()
            pods = [pod for pod in serving if pod.identity.fingerprint == self._fingerprint]
        else:
            pods = self._relay.models.pods_for(self._body.get("model"))
        return self._attempts.allowed(pods, time.monotonic())

    async def _attempt(self, route: Route) -> web.StreamResponse:
        # Read now: by the end of a long prefill, another pod may have the address.
        pod, identity, incarnation = route.decode, route.decode.identity, route.decode.incarnation
        resuming = self._reply.begun
        extra: Json = {}
        if resuming:
            self._body.pop("model", None)  # the same weights may have a new name by now
            extra[resume.FIELD] = self._reply.transcript.resume()
        elif self._attempts.deadline:
            self._count("decode_retries", f"trying decode pod {pod.address}")
        if self._hand_off and not self._lease and (bad := await self._prefill(route, identity)):
            return bad
        if self._lease:
            extra[handoff.FIELD] = self._lease.params

        async with self._post(pod, incarnation, self._body | extra) as answer:
            if answer.status == 200:
                self._lease, self._fingerprint = None, identity.fingerprint
            if resuming:
                self._count("resumes", f"carried on at {pod.address}")
            return await self._reply.relay(answer)

    async def _prefill(self, route: Route, identity: Identity) -> web.StreamResponse | None:
        """Gets a lease if any pod can give one. Returns the answer to a bad request."""
        pod = route.prefill
        if pod is None:  # not logged, since a deployment may have no prefill pods at all
            self._relay.counters["recomputes"] += 1
        while pod:
            lease = self._lease = Lease(pod, identity)
            try:
                with pod.busy():
                    async with self._post(pod, pod.incarnation, lease.ask(self._body)) as answer:
                        if answer.status != 200:
                            return await self._reply.relay(answer)
                        lease.granted(await answer.read())
                        return None
            except LegError as failure:
                self._log(f"lost prefill pod {pod.address}: {failure}")
                self._release()
                self._attempts.prefill_failed(pod, failure)
            if pod := choose_prefill(self._allowed(), identity, self._hashes):
                self._count("prefill_retries", f"trying prefill pod {pod.address}")
            else:
                self._count("recomputes", f"{route.decode.address} computes the prompt itself")
        return None

    @asynccontextmanager
    async def _post(
        self, pod: Pod, incarnation: str, body: Json
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        pod.prefixes.add(self._hashes)
        headers = self._headers | {INCARNATION_HEADER: incarnation, resume.NOTES_HEADER: "1"}
        async with post(self._relay.http, pod, self._path, body, headers) as answer:
            # Once one pod has taken the request, another's 4xx is not the client's fault.
            if self._reply.begun and answer.status != 200:
                raise UnfitError(pod_error(answer.status, await answer.read()))
            yield answer

    def _release(self) -> None:
        if self._lease:
            self._relay.releases.start(self._lease)
            self._lease = None

    def _count(self, counter: str, what: str) -> None:
        self._relay.counters[counter] += 1
        self._log(what)

    def _log(self, what: str) -> None:
        log.warning("request %s: %s", self._id, what)

"""The model pods that the router knows, and what each last said of itself."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NamedTuple

import aiohttp
from pydantic import ValidationError

from pdserve_runtime.contract import (
    AT_ONCE,
    IN_TURN,
    Abilities,
    Failure,
    PodStatus,
    PushAddress,
    Role,
)
from pdserve_runtime.router.prefixes import RecentPrefixes
from pdserve_runtime.web.errors import HttpError
from pdserve_runtime.web.links import BrokenLinks
from pdserve_runtime.web.models import Models, unknown_model
from pdserve_runtime.web.tracing import COMPLETION_ROUTES

_POLL_SECONDS = 5
_SILENCE_SECONDS = 10  # a pod that is silent for this long is dead: a lost node sends no reset
_RETRY_SECONDS = 0.2
FORGET_SECONDS = 60  # after this long, a name with no pods is taken to have been rolled away
FULL_SECONDS = 0.1  # a pod found full is not asked again this soon, since each 429 costs it CPU
GAP_SECONDS = 1  # requests wait this long for a decode pod once the last has stopped

log = logging.getLogger(__name__)


class Identity(NamedTuple):
    """Two pods can hand KV to each other only if their identities are equal."""

    engine: str
    revision: str
    fingerprint: str


class Pod:
    def __init__(self, address: str, name: str = "") -> None:
        self.address, self.name = address, name or address
        self.listed = True  # whether it is among the ready endpoints
        self.domain = ""  # the zone or rack of its node, if that is known
        self.status: PodStatus | None = None  # set exactly while the pod says that it can serve
        # These keep their last known values while the pod cannot serve.
        self.names: frozenset[str] = frozenset()  # its model's, and its adapters'
        self.served_name = self.incarnation = ""
        self.abilities = Abilities()
        self.push_address: PushAddress | None = None
        self.max_length: int | None = None
        self.has_answered = self.is_silent = False
        self.in_flight = 0  # the sequences of this router's requests
        self.held = 0  # those of all routers, as of the pod's last answer
        self._held_when_full, self._full_until = 0, -math.inf
        self.prefixes = RecentPrefixes()
        self.broken_links = BrokenLinks()  # of a decode pod
        self._legs: set[asyncio.Timeout] = set()

    @property
    def serving(self) -> bool:
        return self.listed and self.status is not None

    @property
    def role(self) -> Role | None:
        return self.status.role if self.status else None

    @property
    def may_have_a_queue(self) -> bool:
        """Whether a request should take a place first. A pod with a light load is spared that."""
        turns = self.status.turns if self.status else None
        return turns is not None and (self.in_flight > max(turns / 4, 1) or self.held > turns / 2)

    @property
    def identity(self) -> Identity:
        assert self.status is not None and self.status.cache is not None
        return Identity(self.status.engine, self.status.revision, self.status.cache.fingerprint)

    def serves(self, path: str) -> bool:
        return path in COMPLETION_ROUTES or path in self.abilities.routes

    def has_room_for(self, sequences: int) -> bool:
        """Judges by this router's own requests, and just after a 429 by those of all routers."""
        capacity = self.status.capacity if self.status else None
        reported = self._held_when_full if time.monotonic() < self._full_until else 0
        taken = max(self.in_flight, reported)
        return not (capacity and taken and taken + sequences > capacity)

    def found_full(self) -> None:
        """No answer ends the pause early, or a router with many places would keep them all."""
        self._held_when_full, self._full_until = self.held, time.monotonic() + FULL_SECONDS

    @contextmanager
    def busy(self, sequences: int = 1) -> Iterator[None]:
        self.in_flight += sequences
        try:
            yield
        finally:
            self.in_flight -= sequences

    @asynccontextmanager
    async def while_alive(self) -> AsyncIterator[None]:
        """Ends the block with TimeoutError if the pod is given up."""
        async with asyncio.timeout(None) as leg:
            self._legs.add(leg)
            try:
                yield
            finally:
                self._legs.discard(leg)

    def give_up(self, reason: str) -> None:
        if self._legs:
            log.warning("pod %s: %s; moving %d requests", self.address, reason, len(self._legs))
        while self._legs:
            self._legs.pop().reschedule(0)

    def heard(self, status: PodStatus, deployment: str) -> None:
        if status.member:
            self.has_answered = True
            self.update(None, "a worker of a pod group")
            return
        if status.cache and status.cache.incarnation != self.incarnation:
            self.give_up("another pod has its address")
            self.incarnation = status.cache.incarnation
            self.push_address = status.cache.push_address
        self.served_name = status.served_name if status.deployment == deployment else ""
        self.names = frozenset([self.served_name, *status.adapters] if self.served_name else [])
        self.abilities, self.max_length = status.abilities, status.max_length
        self.held, self.has_answered, self.is_silent = status.sequences, True, False
        if reason := _why_unusable(status, deployment):
            log.warning("pod %s: %s; not using it", self.address, reason)
        self.update(status if status.phase == "Ready" and not reason else None, status.phase)

    def update(self, status: PodStatus | None, reason: str) -> None:
        if (status is None) != (self.status is None):
            log.info("pod %s: %s", self.address, reason)
            self.prefixes = RecentPrefixes()
        self.status = status


def _why_unusable(status: PodStatus, deployment: str) -> str | None:
    if status.deployment != deployment:
        return f"belongs to {status.deployment!r}"
    if (dispatch := status.abilities.dispatch) not in (IN_TURN, AT_ONCE):
        return f"its dispatch {dispatch!r} is unknown to this router"
    if dispatch == AT_ONCE and status.cache and not status.cache.push_address:
        return "it names no address to push KV to"
    return None


def able_decodes(pods: list[Pod]) -> list[Pod]:
    """The decode pods that have a prefill peer, or else those that can compute a prompt alone."""
    decodes = [pod for pod in pods if pod.role == "decode"]
    offered = {pod.identity for pod in pods if pod.role == "prefill"}
    paired = [pod for pod in decodes if pod.identity in offered]
    return paired or [pod for pod in decodes if pod.abilities.decodes_alone]


def _models_of(pods: Iterable[Pod]) -> Models:
    """Where pods differ, as in a rollout, the shortest context is the one that all can serve."""
    lengths: dict[str, list[int | None]] = {}
    for pod in pods:
        for name in pod.names:
            lengths.setdefault(name, []).append(pod.max_length)
    return {name: min(filter(None, lengths[name]), default=None) for name in sorted(lengths)}


class Pods:
    def __init__(
        self, http: aiohttp.ClientSession, tasks: asyncio.TaskGroup, deployment: str
    ) -> None:
        self._http, self._tasks, self._deployment = http, tasks, deployment
        self._followed: dict[str, Pod] = {}
        self._changed = asyncio.Event()
        self._can_decode = False
        self._names_seen: dict[str, float] = {}  # a name outlasts its pods, which may come back
        self._lengths_seen: Models = {}
        self.gap_ends = 0.0  # GAP_SECONDS after the last decode pod stopped serving
        # Once set this stays, so that clients get a 503 and not a Service with no endpoint.
        self.are_known = False
        self.discovery_failure: Failure | None = None  # until the next list of addresses

    @property
    def can_serve(self) -> bool:
        return self._can_decode or time.monotonic() < self.gap_ends

    @property
    def are_cut_off(self) -> bool:
        """Kubernetes lists Ready pods and none answers, so another router may do better."""
        listed = [pod for pod in self._followed.values() if pod.listed]
        return bool(listed) and all(pod.is_silent for pod in listed)

    def set_addresses(
        self, addresses: Mapping[str, str], domains: Mapping[str, str] | None = None
    ) -> None:
        """Takes each pod's name by its address, and its zone or rack by its name."""
        self.discovery_failure = None
        for address in addresses.keys() - self._followed.keys():
            pod = self._followed[address] = Pod(address)
            self._tasks.create_task(self._follow(pod))
        for address, pod in self._followed.items():
            if pod.listed and address not in addresses:
                log.info("pod %s: no longer a ready endpoint", address)
            pod.listed, pod.name = address in addresses, addresses.get(address) or pod.name
            pod.domain = (domains or {}).get(pod.name, "")
        self._announce()

    def expect(self, names: Iterable[str]) -> None:
        """Knows these names before any pod has served them."""
        self._names_seen |= dict.fromkeys(names, math.inf)

    def discovery_failed(self, cause: str) -> None:
        self.discovery_failure = Failure(reason="DiscoveryFailed", message=cause)

    def serving(self, name: object = None) -> list[Pod]:
        pods = self._followed.values()
        return [pod for pod in pods if pod.serving and name in (None, "", *pod.names)]

    def models(self) -> Models:
        remembered = {name: self._lengths_seen.get(name) for name in sorted(self._names_seen)}
        return _models_of(self.serving()) or remembered

    def check_name(self, name: object) -> None:
        if self._names_seen and name not in (None, "", *self._names_seen):
            raise unknown_model(name, self.models())

    def check_route(self, path: str) -> None:
        pods = self.serving()
        if pods and not any(pod.serves(path) for pod in pods):
            engine = pods[0].identity.engine
            raise HttpError(404, f"POST {path}: the {engine} engine does not have this route")

    async def changed(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()

    async def _follow(self, pod: Pod) -> None:
        """Polls a pod's status. One that left the endpoints is followed until its requests end."""
        version, answered = "", time.monotonic()
        while pod.listed or pod.in_flight:
            try:
                status = await self._poll(pod, version)
            except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
                version = ""
                pod.update(None, repr(error))
                self._announce()
                # One refusal is not enough: a drained pod exits with its last bytes in flight.
                if time.monotonic() - answered > _SILENCE_SECONDS - _RETRY_SECONDS:
                    pod.is_silent = True
                    pod.give_up(f"no status for {_SILENCE_SECONDS} s")
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                version, answered = status.version, time.monotonic()
                pod.heard(status, self._deployment)
                self._announce()
        del self._followed[pod.address]

    async def _poll(self, pod: Pod, after: str) -> PodStatus:
        async with (
            asyncio.timeout(_SILENCE_SECONDS),
            self._http.get(
                f"http://{pod.address}/status",
                params={"after": after, "wait": _POLL_SECONDS},
                raise_for_status=True,
            ) as response,
        ):
            return PodStatus.model_validate_json(await response.read())

    def _announce(self) -> None:
        now = time.monotonic()
        could, self._can_decode = self._can_decode, bool(able_decodes(self.serving()))
        if could and not self._can_decode:
            self.gap_ends = now + GAP_SECONDS
        listed = [pod for pod in self._followed.values() if pod.listed]
        self.are_known |= self._can_decode or all(pod.has_answered for pod in listed)
        # A name is forgotten only while another is listed, so an outage of any length keeps it.
        if names := _models_of(listed):
            recent = {n: t for n, t in self._names_seen.items() if now - t < FORGET_SECONDS}
            self._names_seen = recent | dict.fromkeys(names, now)
            self._lengths_seen = {name: self._lengths_seen.get(name) for name in recent} | names
        self._changed.set()
        self._changed = asyncio.Event()

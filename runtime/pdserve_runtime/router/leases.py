"""Leases that the router has asked prefill pods for."""

import asyncio
import secrets
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import msgspec

from pdserve_runtime.router.legs import Json
from pdserve_runtime.router.pods import Identity, Pod
from pdserve_runtime.server import handoff

_RELEASE_TIMEOUT = aiohttp.ClientTimeout(10)


class _Granted(msgspec.Struct):
    params: Json | None = msgspec.field(name=handoff.FIELD)


@dataclass
class Lease:
    pod: Pod
    identity: Identity
    name: str = field(default_factory=lambda: secrets.token_hex(16))
    params: Json | None = None  # for the decode pod

    def ask(self, body: Json) -> Json:
        params = handoff.TransferParams(
            do_remote_decode=True, do_remote_prefill=False, lease_name=self.name
        )
        limits = {"max_tokens": 1, "max_completion_tokens": None, "min_tokens": None}
        return body | limits | {"stream": False, handoff.FIELD: params}

    def granted(self, answer: bytes) -> None:
        self.params = msgspec.json.decode(answer, type=_Granted).params


class Releases:
    """In the background, since a request's own task may have been cancelled."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        self.pending: set[asyncio.Task[None]] = set()

    def start(self, lease: Lease) -> None:
        task = asyncio.create_task(self._release(lease))
        self.pending.add(task)
        task.add_done_callback(self.pending.discard)

    async def _release(self, lease: Lease) -> None:
        url = f"http://{lease.pod.address}{handoff.LEASES_ROUTE}/{lease.name}"
        with suppress(aiohttp.ClientError, TimeoutError):  # then the lease expires
            (await self._http.delete(url, timeout=_RELEASE_TIMEOUT)).release()

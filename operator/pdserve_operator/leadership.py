"""One operator works at a time: the one that holds a Lease."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
from kubernetes.aio.client.exceptions import ApiException
from kubernetes.aio.leaderelection.electionconfig import Config
from kubernetes.aio.leaderelection.leaderelection import LeaderElection
from kubernetes.aio.leaderelection.resourcelock.leaselock import LeaseLock

from pdserve_operator.kube import ApiError, Kube
from pdserve_operator.objects import Key

log = logging.getLogger(__name__)

# A leader that cannot renew gives up within 2 + 8 + 2 * 3 + 2 seconds, so before another may start.
_LEASE_SECONDS = 20
_RENEW_SECONDS = 8
_RETRY_SECONDS = 2
_CALL_SECONDS = 3

Result = TypeVar("Result")


class LeadershipLost(Exception):
    pass


class Leadership:
    def __init__(self, kube: Kube, lease: Key) -> None:
        self._kube, self._lease = kube, lease
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self.won = asyncio.Event()

    async def contend(self) -> None:
        """Raises once the Lease was won and then lost."""

        async def won() -> None:
            log.info("leading as %s", self._identity)
            self.won.set()

        async def lost() -> None:
            raise LeadershipLost(f"could not renew the Lease {self._lease}")

        name, namespace = self._lease.name, self._lease.namespace
        lock = _TimelyLock(name, namespace, self._identity, self._kube.api_client)
        config = Config(lock, _LEASE_SECONDS, _RENEW_SECONDS, _RETRY_SECONDS, won, lost)
        await LeaderElection(config).run()

    async def release(self) -> None:
        """Lets the next operator start now, and not when the Lease runs out."""
        with suppress(ApiError):
            lease = await self._kube.get("Lease", *self._lease)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._kube.set_field(lease, "/spec/holderIdentity", "")


class _TimelyLock(LeaseLock):
    """The library's calls have no deadline, and one lost connection would end the election."""

    async def get(self, name: str, namespace: str) -> Any:
        failure = ApiException(reason="the API server did not answer")
        return await _or_else(super().get(name, namespace), (False, failure))

    async def create(self, *arguments: Any, **named: Any) -> bool:
        return await _or_else(super().create(*arguments, **named), False)

    async def update(self, *arguments: Any, **named: Any) -> bool:
        return await _or_else(super().update(*arguments, **named), False)


async def _or_else(call: Awaitable[Result], failed: Result) -> Result:
    try:
        return await asyncio.wait_for(call, _CALL_SECONDS)
    except (TimeoutError, aiohttp.ClientError):
        return failed

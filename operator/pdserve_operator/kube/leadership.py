"""One operator works at a time: the one that holds a Lease.

The Python client's own election cannot create a Lease (as of 37.0), and has no deadlines.
"""

import asyncio
import logging
import secrets
import socket
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

from pdserve_operator.kube.client import ApiError, Kube
from pdserve_operator.kube.kinds import RESOURCES
from pdserve_operator.objects import Key, Object, version_of

log = logging.getLogger(__name__)

_LEASE_SECONDS = 15
_GIVE_UP_SECONDS = 10  # a leader that cannot renew exits well before another may take over
_RETRY_SECONDS = 1


class LeadershipLost(Exception):
    pass


class Leadership:
    def __init__(self, kube: Kube, lease: Key) -> None:
        self._kube, self._lease = kube, lease
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        # Clocks differ between nodes, so expiry is timed from when we saw the Lease change.
        self._version, self._changed_at = 0, time.monotonic()
        self.won = asyncio.Event()

    async def contend(self) -> NoReturn:
        """Claims and renews the Lease. Raises if it was won and is then lost."""
        loop = asyncio.get_running_loop()
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as term:
                while True:
                    asked_at = loop.time()
                    if await self._claim():
                        term.reschedule(asked_at + _GIVE_UP_SECONDS)
                        self.won.set()
                    await asyncio.sleep(_RETRY_SECONDS * (2 if self.won.is_set() else 1))
        raise LeadershipLost(f"could not renew the Lease {self._lease}")

    async def release(self) -> None:
        """Lets the next operator start now, and not when the Lease runs out."""
        with suppress(ApiError):
            lease = await self._kube.get("Lease", *self._lease)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._kube.replace(lease | {"spec": {}})

    async def _claim(self) -> bool:
        try:
            lease = await self._kube.get("Lease", *self._lease)
            if lease is None:
                header = {"apiVersion": RESOURCES["Lease"][0], "kind": "Lease"}
                await self._kube.create(self._ours(header | {"metadata": self._lease._asdict()}))
            elif self._is_open(lease):
                await self._kube.replace(self._ours(lease))  # fails if another wrote meanwhile
            else:
                return False
        except ApiError as error:
            if error.code != 409:
                log.warning("cannot claim the Lease %s: %s", self._lease, error)
            return False
        if not self.won.is_set():
            log.info("leading as %s", self._identity)
        return True

    def _is_open(self, lease: Object) -> bool:
        if version_of(lease) != self._version:
            self._version, self._changed_at = version_of(lease), time.monotonic()
        if (holder := lease["spec"].get("holderIdentity")) and holder != self._identity:
            if self.won.is_set():
                raise LeadershipLost(f"the Lease {self._lease} is now held by {holder}")
            return time.monotonic() > self._changed_at + _LEASE_SECONDS
        return True

    def _ours(self, lease: Object) -> Object:
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _LEASE_SECONDS,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        return lease | {"spec": spec}

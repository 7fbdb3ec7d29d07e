"""The model pods that the router knows, and what each last said of itself."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import aiohttp
from pydantic import ValidationError

from pdserve_runtime.contract import PodStatus
from pdserve_runtime.router.prefixes import RecentPrefixes

_POLL_SECONDS = 5  # a pod that stops answering is dropped after this and the grace below
_GRACE_SECONDS = 5
_RETRY_SECONDS = 0.2

log = logging.getLogger(__name__)


class Pod:
    def __init__(self, address: str) -> None:
        self.address = address
        self.served_name = self.incarnation = ""
        self.status: PodStatus | None = None  # set exactly while the pod can serve
        self.in_flight = 0
        self.prefixes = RecentPrefixes()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    async def follow(self, http: aiohttp.ClientSession, deployment: str) -> NoReturn:
        version = ""
        while True:
            try:
                async with http.get(
                    f"http://{self.address}/status",
                    params={"after": version, "wait": _POLL_SECONDS},
                    timeout=aiohttp.ClientTimeout(_POLL_SECONDS + _GRACE_SECONDS),
                    raise_for_status=True,
                ) as response:
                    status = PodStatus.model_validate_json(await response.read())
            except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
                version = ""
                self._update(None, repr(error))
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                version = status.version
                if status.deployment != deployment:
                    log.warning("pod %s: belongs to %r", self.address, status.deployment)
                    self.served_name = ""
                    self._update(None, "not ours")
                    continue
                self.served_name = status.served_name
                self.incarnation = status.cache.incarnation if status.cache else ""
                self._update(status if status.phase == "Ready" else None, status.phase)

    def _update(self, status: PodStatus | None, reason: str) -> None:
        if (status is None) != (self.status is None):
            log.info("pod %s: %s", self.address, reason)
            self.prefixes = RecentPrefixes()
        self.status = status


class Pods:
    def __init__(
        self, http: aiohttp.ClientSession, tasks: asyncio.TaskGroup, deployment: str
    ) -> None:
        self._http, self._tasks, self._deployment = http, tasks, deployment
        self._followed: dict[str, tuple[Pod, asyncio.Task[NoReturn]]] = {}

    def set_addresses(self, addresses: set[str]) -> None:
        for address in self._followed.keys() - addresses:
            self._followed.pop(address)[1].cancel()
            log.info("pod %s: no longer a ready endpoint", address)
        for address in addresses - self._followed.keys():
            pod = Pod(address)
            self._followed[address] = (
                pod,
                self._tasks.create_task(pod.follow(self._http, self._deployment)),
            )

    def followed(self) -> list[Pod]:
        return [pod for pod, _ in self._followed.values()]

    def serving(self) -> list[Pod]:
        return [pod for pod, _ in self._followed.values() if pod.status]

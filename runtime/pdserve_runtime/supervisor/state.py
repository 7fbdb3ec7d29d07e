"""The pod's state, from which both the probes and /status are answered."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pdserve_runtime.cache.messages import Manifest
from pdserve_runtime.contract import CacheStatus, Counters, Failure, Phase, PodConfig, PodStatus

log = logging.getLogger(__name__)

_OWNER_STAGES = {
    "started": "sizing the cache",
    "planned": "allocating the cache",
    "allocated": "exporting the cache",
    "exported": "about to signal cache-ready",
}


class PodState:
    def __init__(self, config: PodConfig) -> None:
        self._config = config
        self.counters: Counter[str] = Counter()
        self.draining = False
        self._free_blocks = self._leased_blocks = self._requests = 0
        self._manifest: Manifest | None = None
        self._stages = {"supervisor": "fetching the model"}  # of each process that is not ready
        self._was_ready = self._stopping = False
        self._cause: Failure | None = None
        self._boot = secrets.token_hex(4)
        self._changes = 0
        self._changed = asyncio.Event()

    @property
    def version(self) -> str:
        return f"{self._boot}-{self._changes}"

    @property
    def phase(self) -> Phase:
        if self._cause:
            return "Failed"
        if self._stopping:
            return "Stopping"
        if self.draining:
            return "Draining"
        if self._manifest and not self._stages:
            return "Ready"
        return "Recovering" if self._was_ready else "Starting"

    @property
    def stage(self) -> str:
        if self._cause or self._stopping:
            return "stopping"
        if self.draining:
            return f"draining {self.outstanding}"
        return "; ".join(f"{who}: {what}" for who, what in self._stages.items()) or "serving"

    @property
    def idle(self) -> bool:
        return not (self._requests or self._leased_blocks)

    @property
    def outstanding(self) -> str:
        return f"{self._requests} requests and {self._leased_blocks} leased blocks"

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._work_ended()

    def blocks_changed(self, *, free: int, leased: int) -> None:
        self._free_blocks, self._leased_blocks = free, leased
        self._work_ended()

    def model_fetched(self) -> None:
        self._stages = {"owner": "starting", "engine": "starting"}
        self._announce()

    def owner_reached(self, stage: str) -> None:
        self._stages["owner"] = _OWNER_STAGES[stage]
        self._announce()

    def cache_ready(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._free_blocks = manifest.layout.usable_blocks
        del self._stages["owner"]
        self._announce()

    def engine_reached(self, stage: str) -> None:
        self._stages["engine"] = stage
        self._announce()

    def engine_warm(self) -> None:
        del self._stages["engine"]
        self._announce()

    def engine_died(self) -> None:
        self.counters["engine_restarts"] += 1
        # The owner has revoked every lease, and the next engine starts with an empty pool.
        free = self._manifest.layout.usable_blocks if self._manifest else 0
        self.blocks_changed(free=free, leased=0)
        self.engine_reached("restarting")

    def drain(self) -> None:
        self.draining = True
        self._announce()

    def stop(self, cause: Failure | None = None) -> None:
        self._stopping, self._manifest = True, None
        self._cause = self._cause or cause
        self._announce()

    async def wait(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition():
                    await self._changed.wait()
        return condition()

    def status(self) -> PodStatus:
        return PodStatus(
            version=self.version,
            deployment=self._config.deployment,
            role=self._config.role,
            revision=self._config.revision,
            served_name=self._config.model.served_name,
            phase=self.phase,
            stage=self.stage,
            cause=self._cause,
            cache=self._cache_status(self._manifest) if self._manifest else None,
            counters=Counters(**self.counters),
        )

    def _cache_status(self, manifest: Manifest) -> CacheStatus:
        layout = manifest.layout
        return CacheStatus(
            incarnation=manifest.incarnation,
            fingerprint=manifest.fingerprint,
            identity=manifest.identity,
            dtype=layout.tensors[0].dtype,
            tensors=layout.counts(),
            bytes=layout.nbytes,
            block_size=layout.block_size,
            blocks=layout.usable_blocks,
            free_blocks=self._free_blocks,
            leased_blocks=self._leased_blocks,
            transport=manifest.transport,
        )

    def _work_ended(self) -> None:
        if self.draining and self.idle:
            self._announce()

    def _announce(self) -> None:
        self._was_ready = self._was_ready or self.phase == "Ready"
        self._changes += 1
        self._changed.set()
        self._changed = asyncio.Event()
        log.info("%s (%s)", self.phase, self.stage)

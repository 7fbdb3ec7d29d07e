"""The state of a pod of the builtin engine, from what its cache owner and its engine report."""

from pdserve_runtime.cache.messages import Manifest
from pdserve_runtime.contract import CacheStatus, PodConfig
from pdserve_runtime.pod.state import PodState


class BuiltinState(PodState):
    def __init__(self, config: PodConfig) -> None:
        super().__init__(config, {"supervisor": "fetching the model"})
        self._blocks = self._free_blocks = self._leased_blocks = 0

    @property
    def idle(self) -> bool:
        return super().idle and not self._leased_blocks

    @property
    def outstanding(self) -> str:
        return f"{super().outstanding} and {self._leased_blocks} leased blocks"

    def blocks_changed(self, *, free: int, leased: int) -> None:
        self._free_blocks, self._leased_blocks = free, leased
        self._work_ended()

    def set_stage(self, part: str, stage: str | None) -> None:
        """Records what one part of the pod is waiting for. None means that it is ready."""
        if stage is None:
            del self._stages[part]
        else:
            self._stages[part] = stage
        self._announce()

    def model_fetched(self) -> None:
        self._stages = {"owner": "starting", "engine": "starting"}
        self._announce()

    def cache_ready(self, manifest: Manifest) -> None:
        layout = manifest.layout
        self._blocks = self._free_blocks = layout.usable_blocks
        self._cache = CacheStatus(
            incarnation=manifest.incarnation,
            fingerprint=manifest.fingerprint,
            identity=manifest.identity,
            dtype=layout.tensors[0].dtype,
            tensors=layout.counts(),
            bytes=layout.nbytes,
            block_size=layout.block_size,
            blocks=layout.usable_blocks,
            transport=manifest.transport,
        )
        self.set_stage("owner", None)

    def engine_died(self) -> None:
        self.counters["engine_restarts"] += 1
        # The owner has revoked every lease, and the next engine starts with an empty pool.
        self.blocks_changed(free=self._blocks, leased=0)
        self.running = self.waiting = 0
        self.set_stage("engine", "restarting")

    def _cache_status(self) -> CacheStatus | None:
        usage = {"free_blocks": self._free_blocks, "leased_blocks": self._leased_blocks}
        return self._cache and self._cache.model_copy(update=usage)

"""How long a pod's requests and pulls take, under vLLM's names where it has the same measure."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from prometheus_client import CollectorRegistry, Histogram

from pdserve_runtime.builtin.server.writer import Delta
from pdserve_runtime.web.metrics import BUCKETS


class Timings:
    def __init__(self, registry: CollectorRegistry, model: str) -> None:
        def histogram(name: str, meaning: str) -> Histogram:
            family = Histogram(name, meaning, ["model_name"], registry=registry, buckets=BUCKETS)
            return family.labels(model)

        self._first = histogram("vllm:time_to_first_token_seconds", "From arrival at this pod.")
        self._between = histogram("vllm:inter_token_latency_seconds", "Between a choice's outputs.")
        self._whole = histogram("vllm:e2e_request_latency_seconds", "From arrival to the end.")
        self.pull = histogram("pdserve_kv_transfer_seconds", "Of each completed pull.")

    async def timed(self, deltas: AsyncGenerator[Delta], arrived: float) -> AsyncGenerator[Delta]:
        last: dict[int, float] = {}  # by choice
        async with aclosing(deltas):
            async for delta in deltas:
                if delta.tokens:
                    if delta.index in last:
                        self._between.observe(delta.time - last[delta.index])
                    else:
                        self._first.observe(delta.time - arrived)
                    last[delta.index] = delta.time
                if delta.finish:
                    self._whole.observe(delta.time - arrived)
                yield delta

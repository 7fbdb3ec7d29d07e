"""A model pod's state as Prometheus metrics, under vLLM's names where the meaning is the same."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from pdserve_runtime.pod.state import PodState

_ENGINE_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens of the requests begun."),
    "vllm:generation_tokens": ("generated_tokens", "Tokens generated."),
    "vllm:prefix_cache_queries": ("prefix_queries", "Prompt tokens looked up in the prefix cache."),
    "vllm:prefix_cache_hits": ("prompt_tokens_cached", "Prompt tokens found there."),
    "vllm:num_preemptions": ("preemptions", "Sequences that gave up their blocks."),
    "vllm:spec_decode_num_draft_tokens": ("drafts_proposed", "Draft tokens checked."),
    "vllm:spec_decode_num_accepted_tokens": ("drafts_accepted", "Draft tokens accepted."),
    "pdserve_leases_granted": ("leases_granted", "Prompts offered to a decode pod."),
    "pdserve_leases_expired": ("leases_expired", "Leases that nobody pulled or gave up."),
}
_TRANSFER_COUNTERS = {
    "pdserve_kv_transfers": ("pulls_done", "Completed pulls."),
    "pdserve_kv_transfer_bytes": ("bytes_pulled", "Bytes of completed pulls."),
    "pdserve_kv_transfer_failures": ("pulls_failed", "Failed pulls, each followed by a recompute."),
}


def read_metrics(state: PodState) -> Iterator[Metric]:
    status = state.status()
    cache = status.cache

    def one(
        kind: type[CounterMetricFamily | GaugeMetricFamily],
        name: str,
        meaning: str,
        value: float,
        **labels: str,
    ) -> Metric:
        family = kind(name, meaning, labels=["model_name", *labels])
        family.add_metric([status.served_name, *labels.values()], value)
        return family

    def gauge(name: str, meaning: str, value: float, **labels: str) -> Metric:
        return one(GaugeMetricFamily, name, meaning, value, **labels)

    def counters(table: dict[str, tuple[str, str]], **labels: str) -> Iterator[Metric]:
        for name, (counter, meaning) in table.items():
            yield one(CounterMetricFamily, name, meaning, state.counters[counter], **labels)

    yield gauge("pdserve_pod_ready", "1 while /readyz is 200.", status.phase == "Ready")
    yield from counters({"pdserve_engine_restarts": ("engine_restarts", "Engines replaced.")})
    if cache is None:
        return
    facts = {"engine": status.engine, "dtype": cache.dtype, "transport": cache.transport}
    yield gauge("pdserve_cache_info", "Present while the cache is ready.", 1, **facts)
    if cache.blocks is None or cache.free_blocks is None:
        return  # a stock engine tells its supervisor no more, and has metrics of its own
    used = 1 - cache.free_blocks / cache.blocks
    yield gauge("vllm:kv_cache_usage_perc", "The share of blocks held, from 0 to 1.", used)
    yield gauge("vllm:num_requests_running", "Sequences in the batch.", state.running)
    yield gauge("vllm:num_requests_waiting", "Sequences queued, or being pulled.", state.waiting)
    yield from counters(_ENGINE_COUNTERS)
    yield from counters(_TRANSFER_COUNTERS, transport=cache.transport)

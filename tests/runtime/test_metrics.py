"""What a scraper reads from real pods."""

import pytest

from pdserve_runtime.contract import CacheStatus, ModelSource, PodConfig
from pdserve_runtime.pod.metrics import PodMetrics
from pdserve_runtime.sidecar.state import SidecarState
from tests.support.checkpoints import write_checkpoint
from tests.support.pods import MODEL, ModelPod, Router, events
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    model = write_checkpoint(
        tmp_path_factory.mktemp("long"), mtp=True, max_position_embeddings=8192
    )
    settings = {"speculative": {"method": "mtp"}, "cache": {"size_bytes": 16 << 20}}
    with (
        ModelPod(model, "prefill", max_sequences=1, **settings) as prefill,
        ModelPod(model, max_sequences=1, **settings) as decode,
    ):
        yield prefill.wait_ready(), decode.wait_ready()


def test_pods_count_their_work_and_name_their_transport(pair, keep):
    prefill, decode = pair
    router = keep(Router(prefill, decode)).wait_ready()
    for _ in range(2):
        router.complete(list(range(40)))
    decode.wait_idle()

    found, status = decode.metrics(), decode.status()
    assert status.cache.transport == "zmq"
    for name in ("pdserve_cache_info", "pdserve_kv_transfer_bytes_total"):
        assert found[name].labels["transport"] == status.cache.transport
        assert found[name].labels["model_name"] == MODEL
    expected = {
        "vllm:prompt_tokens_total": 80,
        "vllm:generation_tokens_total": 48,
        "vllm:prefix_cache_queries_total": 80,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:e2e_request_latency_seconds_count": 2,
        "vllm:inter_token_latency_seconds_count": 46 - status.counters.drafts_accepted,
        "vllm:spec_decode_num_draft_tokens_total": status.counters.drafts_proposed,
        "vllm:spec_decode_num_accepted_tokens_total": status.counters.drafts_accepted,
        "vllm:kv_cache_usage_perc": 0,
        "vllm:num_requests_running": 0,
        "pdserve_kv_transfer_seconds_count": 2,
        "pdserve_kv_transfer_bytes_total": status.counters.bytes_pulled,
        "pdserve_kv_transfer_failures_total": 0,
        "pdserve_kv_transfer_time_seconds_total": status.counters.pull_microseconds / 1e6,
    }
    timed = found["pdserve_kv_transfer_seconds_sum"].value
    assert 0 < status.counters.pull_microseconds == pytest.approx(timed * 1e6, abs=2)
    assert found["pdserve_cache_info"].labels["device"] == "cpu"
    assert {name: found[name].value for name in expected} == expected
    assert prefill.metrics()["pdserve_leases_granted_total"].value == 2

    list(events(router.post(prompt="hi", stream=True)))
    assert router.post(prompt=[]).status_code == 400
    lines = {
        'pdserve_router_requests_total{code="200"} 3.0',
        'pdserve_router_requests_total{code="400"} 1.0',
        "pdserve_router_requests_in_flight 0.0",
        "pdserve_router_time_to_first_token_seconds_count 1.0",
    }
    # The router counts a request after it has answered it.
    wait_for(lambda: lines <= set(router.metrics_text().splitlines()), lines, timeout=30)


@pytest.mark.parametrize("engine", ["vllm", "fastdeploy"])
def test_a_stock_pod_exports_the_transfers_it_counts_and_none_of_its_engines_names(engine):
    model = ModelSource(name="/model", served_name=MODEL)
    config = PodConfig(engine=engine, role="decode", revision="a", model=model, device="gpu")
    state = SidecarState(config, engine)
    cache = CacheStatus(
        incarnation="a", fingerprint="b", dtype="auto", block_size=16, transport="nixl"
    )
    state.observed({}, cache)
    state.counters.update(pulls_done=3, pulls_failed=1, bytes_pulled=900, engine_restarts=2)
    state.counters.update(pull_microseconds=1500, leases_expired=4, generated_tokens=9)

    families = PodMetrics(state, config).collect()
    found = {sample.name: sample.value for family in families for sample in family.samples}
    expected = {"pdserve_pod_ready": 1, "pdserve_cache_info": 1, "pdserve_engine_restarts_total": 2}
    if engine == "vllm":
        expected |= {
            "pdserve_kv_transfers_total": 3,
            "pdserve_kv_transfer_failures_total": 1,
            "pdserve_kv_transfer_bytes_total": 900,
            "pdserve_kv_transfer_time_seconds_total": 0.0015,
            "pdserve_leases_granted_total": 0,
            "pdserve_leases_expired_total": 4,
        }
    assert found == expected


def test_gauges_show_the_work_in_hand(pair):
    pod = pair[0]  # the other test reads the decode pod's totals

    def running_and_waiting():
        found = pod.metrics()
        return [found[f"vllm:num_requests_{state}"].value for state in ("running", "waiting")]

    with pod.post(prompt="hello", max_tokens=8000, ignore_eos=True, stream=True, n=3):
        wait_for(lambda: running_and_waiting() == [1, 2], "one sequence to run and two to wait")
        assert 0 < pod.metrics()["vllm:kv_cache_usage_perc"].value < 1
    pod.wait_idle()

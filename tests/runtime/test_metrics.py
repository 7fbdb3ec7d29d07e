"""What a scraper reads from real pods."""

from tests.support.checkpoints import write_checkpoint
from tests.support.pods import MODEL, ModelPod, Router, events


def test_pods_count_their_work_and_name_their_transport(tiny_model, backend, keep):
    settings = {"transfer_backend": backend, "speculative": {"method": "mtp"}}
    prefill, decode = (keep(ModelPod(tiny_model, r, **settings)) for r in ("prefill", "decode"))
    router = keep(Router(prefill, decode)).wait_ready()
    for _ in range(2):
        router.complete(list(range(40)))
    decode.wait_idle()

    found, status = decode.metrics(), decode.status()
    assert status.cache.transport.startswith(backend)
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
    }
    assert {name: found[name].value for name in expected} == expected
    assert prefill.metrics()["pdserve_leases_granted_total"].value == 2

    list(events(router.post(prompt="hi", stream=True)))
    assert router.post(prompt=[]).status_code == 400
    lines = set(router.metrics_text().splitlines())
    assert {
        'pdserve_router_requests_total{code="200"} 3.0',
        'pdserve_router_requests_total{code="400"} 1.0',
        "pdserve_router_requests_in_flight 0.0",
        "pdserve_router_time_to_first_token_seconds_count 1.0",
    } <= lines


def test_gauges_show_the_work_in_hand(tmp_path, keep):
    model = write_checkpoint(tmp_path, max_position_embeddings=8192)
    pod = keep(ModelPod(model, max_sequences=1, cache={"size_bytes": 16 << 20})).wait_ready()
    body = {"prompt": "hello", "max_tokens": 8000, "ignore_eos": True, "stream": True, "n": 3}
    with pod.post(**body):
        pod.wait_status(lambda status: status.counters.generated_tokens, "a token")
        found = pod.metrics()
    assert [found[f"vllm:num_requests_{state}"].value for state in ("running", "waiting")] == [1, 2]
    assert 0 < found["vllm:kv_cache_usage_perc"].value < 1

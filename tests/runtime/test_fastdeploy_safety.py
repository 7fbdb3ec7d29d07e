"""What a FastDeploy pod keeps in and keeps out by default, and what its canary proves."""

import asyncio
from contextlib import contextmanager
from functools import partial

import psutil
import pytest
import requests

from pdserve_runtime.contract import CANARY_OFFER_ROUTE, CANARY_PULL_ROUTE, CanaryOffer
from pdserve_runtime.sidecar import canary
from pdserve_runtime.sidecar.at_once import cross_at_once
from pdserve_runtime.sidecar.engine_api import EngineApi
from pdserve_runtime.sidecar.state import SidecarState
from tests.runtime.test_fastdeploy_router import serving
from tests.support.fastdeploy_pods import FastDeployPod
from tests.support.pods import HOST, MODEL
from tests.support.waiting import wait_for

SECRET = "my private words"
KEY = "the-pod-key"
KEYED = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def pair(tiny_model):
    prefill, decode = FastDeployPod(tiny_model, "prefill"), FastDeployPod(tiny_model)
    with serving(prefill, decode) as router:
        yield router, prefill, decode


@contextmanager
def switched(pod, switch):
    pod.on(switch)
    try:
        yield
    finally:
        pod.off(switch)


def test_only_the_ports_that_peers_need_listen_beyond_loopback(pair):
    pod = pair[2]
    engine = psutil.Process(pod.engine.pid)
    listening = [
        socket.laddr
        for process in (engine, *engine.children(recursive=True))
        for socket in process.net_connections("tcp")
        if socket.status == psutil.CONN_LISTEN
    ]
    beyond = {port for host, port in listening if host != HOST}
    assert beyond == {pod.settings.ports.connector, *pod.settings.rdma_ports}


def test_the_metrics_port_shows_the_engines_metrics_and_nothing_else(pair):
    url = f"http://{HOST}:{pair[2].settings.ports.metrics}"
    assert "fastdeploy:num_requests_running" in requests.get(f"{url}/metrics", timeout=60).text
    for path in ("/config-info", "/health", "/status"):
        assert requests.get(url + path, timeout=60).status_code == 404
    assert requests.post(f"{url}/v1/completions", json={}, timeout=60).status_code == 404


def cached_tokens(router, **fields):
    usage = router.post(prompt=SECRET, **fields).json()["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_no_prefix_is_shared_across_salts(pair):
    assert [cached_tokens(pair[0], cache_salt=salt) for salt in "AB"] == [0, 0]


def test_a_pod_that_is_told_to_share_prefixes_serves_every_salt_and_says_so(tiny_model):
    prefill, decode = (
        FastDeployPod(tiny_model, "prefill", args=["--enable-prefix"]),
        FastDeployPod(tiny_model),
    )
    with serving(prefill, decode) as router:
        assert [cached_tokens(router, cache_salt=salt) for salt in "AB"] == [0, 3]
        assert ["all API keys" in pod.log for pod in (prefill, decode)] == [True, False]


def test_pods_with_different_templates_in_their_args_never_pair(tiny_model, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    with (
        FastDeployPod(tiny_model, "prefill", args=[f"--chat-template={tmp_path}/a"]) as prefill,
        FastDeployPod(tiny_model, args=[f"--chat-template={tmp_path}/b"]) as decode,
    ):
        offer = offer_of(prefill.wait_ready())
        assert pull(decode.wait_ready(), offer) == "their fingerprints differ"


def test_a_refused_field_reaches_neither_engine(pair):
    router, prefill, decode = pair
    before = prefill.received, decode.received
    for field, value in (("suffix", {"num_computed_tokens": 2}), ("prompt", [10**6])):
        refusal = router.post(**{"prompt": "one", field: value})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, field)
    assert (prefill.received, decode.received) == before
    assert router.post(prompt=[1, 2]).status_code == 200


def test_no_prompt_reaches_the_log_or_the_status_through_a_crash_and_restarts(tiny_model):
    with FastDeployPod(tiny_model) as pod:
        pod.wait_ready().on("crash")
        assert (
            pod.post(prompt=SECRET, request_id="a", disaggregate_info={"a": 1}).status_code == 502
        )
        told = pod.wait_cause("EngineExited").message
        assert told.endswith("/log/workerlog.0") and SECRET in pod.received[0]
        assert "[workerlog.0] INFO loading weights" in pod.log

        pod.process.terminate()
        pod.process.wait(60)
        told += pod.log
        pod.start_supervisor()
        pod.on("hold-weights", "fail-start")
        pod.start_engine()
        pod.wait_stage("its API does not answer yet")
        pod.off("hold-weights")
        told += pod.wait_cause("EngineExited").message + pod.log
        assert SECRET not in told


def offer_of(prefill, headers=None):
    return requests.post(prefill.url + CANARY_OFFER_ROUTE, headers=headers, timeout=60).json()


def pull(decode, offer, headers=None):
    answer = requests.post(decode.url + CANARY_PULL_ROUTE, json=offer, headers=headers, timeout=60)
    assert answer.status_code == 200, answer.text
    assert answer.json()["incarnation"] == decode.status().cache.incarnation
    return answer.json()["error"]


def test_the_canary_is_one_request_through_both_engines_and_the_key_reaches_neither(
    tiny_model, tmp_path
):
    (key_file := tmp_path / "key").write_text(KEY)
    with (
        FastDeployPod(tiny_model, "prefill", key_file=key_file) as prefill,
        FastDeployPod(tiny_model, key_file=key_file) as decode,
    ):
        assert decode.wait_ready().status().abilities.moves_canary
        offer = offer_of(prefill.wait_ready(), KEYED)
        assert offer["incarnation"] == prefill.status().cache.incarnation
        assert prefill.post(CANARY_OFFER_ROUTE).status_code == 401
        assert decode.post(CANARY_PULL_ROUTE, **offer).status_code == 401
        assert pull(decode, offer, KEYED) is None
        (first,), (second,) = prefill.received, decode.received
        assert first.partition(":")[0] == second.partition(":")[0] and KEY not in first + second


def test_the_drain_hook_needs_no_pod_key(tiny_model, tmp_path):
    (key_file := tmp_path / "key").write_text(KEY)
    with FastDeployPod(tiny_model, key_file=key_file) as pod:
        assert requests.post(f"{pod.wait_ready().url}/drain", timeout=60).status_code == 200
        assert pod.status().phase == "Draining"


@pytest.mark.parametrize(
    ("role", "switch", "cause"),
    [
        (1, "fail-prefill", "prefill answered 500: PD Error: the switch fail-prefill is on"),
        (1, "reschedule", "prefill gave the request back"),
        (2, "refuse-push", "decode refused"),
        (2, "reschedule", "decode gave the request back"),
        (2, "busy", "decode answered 429"),
        (2, "lose-answer", "decode answered with 0 of 3 tokens"),
    ],
)
def test_a_canary_that_gets_no_tokens_names_the_cause(pair, role, switch, cause):
    _, prefill, decode = pair
    with switched(pair[role], switch):
        assert cause in pull(decode, offer_of(prefill))
    assert pull(decode, offer_of(prefill)) is None


def test_an_offer_that_is_stale_or_no_offer_sends_no_request(pair):
    _, prefill, decode = pair
    offer, before = offer_of(prefill), decode.received
    assert "restarted" in pull(decode, offer | {"incarnation": "earlier"})
    assert "/status" in pull(decode, offer | {"port": prefill.settings.ports.metrics})
    assert decode.post(CANARY_PULL_ROUTE, host="a name").status_code == 400
    assert decode.received == before


def test_a_slow_first_request_is_waited_for_across_pulls_and_sent_once(pair, monkeypatch):
    _, prefill, decode = pair
    offer, before = CanaryOffer(**offer_of(prefill)), len(prefill.received)

    async def pulls():
        state = SidecarState(decode.config, "FastDeploy")
        state.observed({}, decode.status().cache)
        api = EngineApi("FastDeploy", decode.settings.ports.api, keep_alive_seconds=0)
        async with api.http:
            proof = partial(cross_at_once, model=MODEL)
            trials = canary.RequestCanary(decode.config, state, api.http, api, proof)
            with switched(prefill, "hold-prefill"), monkeypatch.context() as patch:
                patch.setattr(canary, "CANARY_SECONDS", 0.01)
                assert "no answer" in (await trials.join(offer, "ours")).error
                await asyncio.to_thread(wait_for, lambda: prefill.received[before:], "the request")
                assert "no answer" in (await trials.join(offer, "ours")).error
            return (await trials.join(offer, "ours")).error

    assert asyncio.run(pulls()) is None and len(prefill.received) == before + 1

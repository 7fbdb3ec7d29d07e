"""The router's FastDeploy dispatch, through real supervisors to the stand-in."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import product

import pytest
import requests

from tests.support.checkpoints import write_checkpoint
from tests.support.fastdeploy_pods import FastDeployPod
from tests.support.pods import HOST, ModelPod, Router, events
from tests.support.waiting import wait_for

PROMPT = "one two three"


@contextmanager
def serving(*pods):
    with ExitStack() as stack:
        for pod in pods:
            stack.enter_context(pod)
        yield stack.enter_context(Router(*pods, min_handoff_chars=64)).wait_pods(*pods)


def text_of(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def answer(router, stream):
    response = router.post(prompt=PROMPT, stream=stream)
    assert response.status_code == 200, response.text
    return text_of(events(response) if stream else [response.json()])


@pytest.fixture(scope="module")
def pair(tiny_model):
    prefill, decode = FastDeployPod(tiny_model, "prefill"), FastDeployPod(tiny_model)
    with serving(prefill, decode) as router:
        yield router, prefill, decode


@pytest.mark.parametrize("stream", [False, True])
def test_even_a_short_prompt_goes_through_prefill(pair, stream):
    assert answer(pair[0], stream).endswith(f" {PROMPT}")


def test_a_client_chooses_neither_the_peer_nor_the_request_id(pair):
    info = {"decode_ip": HOST, "decode_connector_port": "1"}
    messages = [{"role": "user", "content": PROMPT}]
    body = {"messages": messages, "model": "", "request_id": "mine", "disaggregate_info": info}
    reply = pair[0].post("/v1/chat/completions", **body).json()
    assert reply["choices"][0]["message"]["content"].endswith(PROMPT) and "mine" not in reply["id"]


def test_a_bad_request_is_the_clients_fault_and_not_retried(pair):
    router, _, decode = pair
    before = router.counts()
    response = router.post(prompt=PROMPT, max_tokens=0)
    assert response.status_code == 400 and "max_tokens" in response.text
    chat = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 0}
    assert router.post("/v1/chat/completions", **chat).status_code == 400
    assert router.counts() == before
    assert decode.post(prompt=PROMPT).status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_prefill_leaves_nobody_waiting_on_decode(pair, stream):
    router, prefill, _ = pair
    prefill.on("fail-prefill")
    try:
        response = router.post(prompt=PROMPT, stream=stream)
    finally:
        prefill.off("fail-prefill")
    assert response.status_code >= 500 and "fail-prefill" in response.json()["error"]["message"]


def test_a_decode_pod_that_turns_a_request_down_is_passed_over(tiny_model):
    prefill = FastDeployPod(tiny_model, "prefill")
    decodes = FastDeployPod(tiny_model), FastDeployPod(tiny_model)
    with serving(prefill, *decodes) as router:
        # With each in turn, since the router prefers the one that had the prompt last.
        for switch, stream in product(["refuse-push", "reschedule", "busy"], [False, True]):
            for pod in decodes:
                pod.on(switch)
                assert all(answer(router, stream).endswith(PROMPT) for _ in range(4))
                pod.off(switch)
        assert router.counts().keys() == {"prefill_retries", "decode_retries"}

        prefill.on("reschedule")
        assert "pd_reschedule" in router.post(prompt=PROMPT).json()["error"]["message"]
        prefill.on("busy")
        assert router.post(prompt=PROMPT).status_code == 429


def test_only_the_pod_itself_may_drain_it(pair):
    with socket.create_connection((HOST, pair[2].port), 60, ("127.0.0.2", 0)) as link:
        link.sendall(b"POST /drain HTTP/1.1\r\nHost: pod\r\nContent-Length: 0\r\n\r\n")
        assert b" 403 " in link.recv(100)


def test_a_lost_prefill_is_replaced_but_decode_cannot_do_without_one(tiny_model):
    first, second = (FastDeployPod(tiny_model, "prefill", switches=["hold-prefill"]) for _ in "12")
    decode = FastDeployPod(tiny_model)
    with serving(first, second, decode) as router, ThreadPoolExecutor() as pool:
        reply = pool.submit(answer, router, True)
        wait_for(lambda: first.received + second.received, "a prefill to begin")
        lost, other = (first, second) if first.received else (second, first)
        other.off("hold-prefill")
        lost.messager(0).kill()
        assert reply.result(120).endswith(PROMPT)
        assert router.counts() == {"prefill_retries": 1}

        other.end_container()
        response = router.wait_pods(decode).post(prompt=PROMPT)
        assert response.status_code == 503 and "no prefill pod" in response.text


def test_a_lost_decode_is_replaced_only_while_the_client_has_nothing(tiny_model):
    prefill = FastDeployPod(tiny_model, "prefill")
    first, second = (FastDeployPod(tiny_model, switches=["hold-stream"]) for _ in "12")
    with serving(prefill, first, second) as router, ThreadPoolExecutor() as pool:
        reply = pool.submit(answer, router, False)
        wait_for(lambda: first.received + second.received, "a decode to begin")
        lost, other = (first, second) if first.received else (second, first)
        other.off("hold-stream")
        lost.end_container()
        assert reply.result(120).endswith(PROMPT)

        router.wait_pods(prefill, other)
        other.on("hold-stream")
        stream = events(router.post(prompt=PROMPT, stream=True))
        next(stream)
        other.end_container()
        (last,) = stream
        assert last["error"]["code"] == "stream_lost"
        assert router.counts() == {"decode_retries": 1, "failures": 1}


def test_the_hook_returns_when_the_work_has_ended_and_a_new_run_serves_again(tiny_model):
    prefill, decode = FastDeployPod(tiny_model, "prefill"), FastDeployPod(tiny_model)
    with serving(prefill, decode) as router, ThreadPoolExecutor() as pool:
        decode.on("hold-stream")
        stream = events(router.post(prompt=PROMPT, stream=True))
        next(stream)
        hook = pool.submit(requests.post, f"{decode.url}/drain", timeout=120)
        assert decode.wait_stage("draining 1 requests").phase == "Draining"
        router.wait_pods(prefill)
        assert decode.post(prompt=PROMPT).json()["error"]["code"] == "draining"
        assert not hook.done()
        decode.off("hold-stream")
        assert text_of(stream) == f" {PROMPT}"
        assert hook.result(120).text == "0 requests left\n"

        decode.engine.terminate()
        assert decode.wait_status(lambda status: not status.cache, "the end").cause is None
        decode.start_engine()
        assert answer(router.wait_pods(prefill, decode), True).endswith(PROMPT)


def test_a_drain_ends_at_its_deadline(tiny_model):
    prefill = FastDeployPod(tiny_model, "prefill", drainTimeoutSeconds=0)
    decode = FastDeployPod(tiny_model, switches=["hold-stream"], drainTimeoutSeconds=0)
    with serving(prefill, decode) as router:
        stream = events(router.post(prompt=PROMPT, stream=True))
        next(stream)
        assert requests.post(f"{decode.url}/drain", timeout=120).text == "1 requests left\n"


def test_no_pair_crosses_weights_or_engines(tiny_model, tmp_path):
    """All four have one revision, so that only fingerprint and engine keep them apart."""
    other = write_checkpoint(tmp_path / "other", seed=1, mtp=True)
    prefill, decode = FastDeployPod(tiny_model, "prefill"), FastDeployPod(tiny_model)
    revision = decode.config.revision
    stranger = FastDeployPod(other, revision=revision)
    builtin = ModelPod(tiny_model, revision=revision)
    with serving(prefill, decode, stranger, builtin) as router:
        expected = f"{tiny_model.name}>{tiny_model.name} {PROMPT}"
        assert {answer(router, False) for _ in range(20)} == {expected}

        prefill.on("fail-prefill")  # then the request starts afresh, on the other engine
        assert router.complete(PROMPT)["token_ids"] == builtin.complete(PROMPT)["token_ids"]
        assert not stranger.received

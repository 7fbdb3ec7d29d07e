"""Too many requests, too large a body or too slow a client: none may harm other clients."""

import gzip
import json
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest
import requests

from pdserve_runtime.web import bodies
from tests.support.pods import HOST, ModelPod, Router, counted, events, raw_request
from tests.support.waiting import wait_for

CAPACITY = 4
LONG = {"prompt": "hello", "max_tokens": 200, "ignore_eos": True, "temperature": 0}


def cap_memory(server, headroom):
    """Lets the process grow by `headroom` bytes. Past that it would answer 500, or die."""
    process = psutil.Process(server.process.pid)
    limit = process.memory_info().data + headroom
    process.rlimit(psutil.RLIMIT_DATA, (limit, limit))


@contextmanager
def capped_pods(model):
    patient = "--frozen-seconds=600"  # tests stop the engine, to keep its queue full
    small = {"max_sequences": 2, "args": ["--max-waiting", str(CAPACITY - 2), patient]}
    with ModelPod(model, "prefill", **small) as prefill, ModelPod(model, **small) as decode:
        for pod in (prefill, decode):
            pod.wait_ready().complete("warm")
            cap_memory(pod, 384 << 20)
        yield prefill, decode


@contextmanager
def capped_router(*pods):
    with Router(*pods, body_budget_bytes=64 << 20) as router:
        router.wait_pods(*pods).complete("warm")
        cap_memory(router, 192 << 20)
        yield router


@pytest.fixture(scope="module")
def pods(tiny_model):
    with capped_pods(tiny_model) as started:
        yield started


@pytest.fixture
def served(pods):
    with capped_router(*pods) as router:
        yield router, *pods


def send(server, data, **headers):
    return requests.post(f"{server.url}/v1/completions", data=data, headers=headers, timeout=240)


def padded(padding):
    return b'{"prompt": "hi", "max_tokens": 1, "padding": ' + padding + b"}"


def nested(depth):
    return padded(b"[" * (depth - 1) + b"]" * (depth - 1))


PAST_A_LIMIT = {
    "bytes": (lambda: padded(b'"' + b"a" * bodies.MAX_BODY_BYTES + b'"'), 413, "16 MiB"),
    "chunked": (lambda: (b" " * (1 << 20) for _ in range(17)), 413, "16 MiB"),
    "depth": (lambda: nested(bodies.MAX_DEPTH + 1), 400, "nested"),
    "unclosed": (lambda: b"[" * 100_000, 400, "nested"),
    "brackets": (lambda: b"[" * (8 << 20), 413, "lists and objects"),
    "objects": (lambda: padded(b"[" + b"{}," * 4_000_000 + b"0]"), 413, "lists and objects"),
    "numbers": (lambda: padded(b"[" + b"0," * 7_000_000 + b"0]"), 413, "values"),
    "prompt": (lambda: json.dumps({"prompt": "a b " * 3_000_000}), 400, "context length"),
    "token-ids": (lambda: json.dumps({"prompt": [7] * 500_000}), 400, "context length"),
}


@pytest.mark.parametrize("door", [0, 2], ids=["router", "pod"])
@pytest.mark.parametrize(("body", "status", "words"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_past_a_limit_the_answer_names_it(served, door, body, status, words):
    response = send(served[door], body())
    assert response.status_code == status and words in response.json()["error"]["message"]


def test_a_compressed_body_counts_at_its_full_size(served):
    bomb = gzip.compress(b" " * (256 << 20), 1)
    assert send(served[0], bomb, **{"Content-Encoding": "gzip"}).status_code == 413


def test_up_to_a_limit_a_request_is_served(served):
    brackets_in_text = json.dumps('[{\\"' * 100_000).encode()
    for body in (
        nested(bodies.MAX_DEPTH),
        padded(brackets_in_text),
        padded(b"0" + b" " * 15_000_000),
    ):
        assert send(served[0], body).status_code == 200


def test_at_ten_times_capacity_the_accepted_finish_and_the_rest_may_retry(served):
    router, prefill, decode = served
    expected = router.post(**LONG).json()["choices"][0]["text"]
    engine = decode.child("engine")
    with ThreadPoolExecutor(10 * CAPACITY) as pool:
        engine.suspend()
        try:
            calls = [pool.submit(router.post, **LONG) for _ in range(10 * CAPACITY)]
            # The engine is stopped, so this shows that no 429 waits for it.
            wait_for(lambda: sum(c.done() for c in calls) >= 9 * CAPACITY, "the refusals")
        finally:
            engine.resume()
    responses = [call.result() for call in calls]
    assert Counter(r.status_code for r in responses) == {200: CAPACITY, 429: 9 * CAPACITY}
    for response in responses:
        if response.ok:
            assert response.json()["choices"][0]["text"] == expected
        else:
            assert response.headers["Retry-After"] == "1"
    prefill.wait_idle()
    decode.wait_idle()


def test_a_pod_bounds_its_own_queue(pods):
    decode = pods[1]
    engine = decode.child("engine")
    engine.suspend()
    try:
        with decode.full_queue(CAPACITY, **LONG):
            assert decode.get("/readyz").ok
    finally:
        engine.resume()
    # A request for the whole capacity fits only when every place has come back.
    wait_for(lambda: decode.post(prompt="hello", n=CAPACITY).ok, "room")


def test_a_flood_of_huge_prompts_stays_under_the_cap_and_others_are_served(tiny_model, keep):
    """These pods are the test's own, so that no other test's memory counts against their caps."""
    prefill, decode = keep(capped_pods(tiny_model))
    router = keep(capped_router(prefill, decode))
    huge = json.dumps({"prompt": "a b " * 3_000_000}).encode()
    expected = router.complete("hello")
    with ThreadPoolExecutor(40) as pool:
        calls = [pool.submit(send, router, huge) for _ in range(40)]
        while not all(call.done() for call in calls):
            assert router.get("/livez").ok and decode.get("/readyz").ok
            chunks = events(decode.post(prompt="hello", temperature=0, max_tokens=24, stream=True))
            assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected["text"]
    assert {call.result().status_code for call in calls} <= {400, 429}
    assert router.complete("hello") == expected


def unread_stream(server):
    """Opens a stream that is larger than the kernel's buffers, and reads none of it."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    sock.connect((HOST, server.port))
    sock.sendall(raw_request(LONG | {"n": 64, "logprobs": 20, "stream": True}))
    return closing(sock)


def test_a_slow_reader_stalls_nobody_and_is_dropped_in_the_end(tiny_model, keep):
    decode = keep(ModelPod(tiny_model, max_sequences=65))
    patient, strict = keep(Router(decode)), keep(Router(decode, client_timeout_seconds=1))
    expected = patient.wait_ready().post(**LONG).json()["choices"][0]["text"]
    before = decode.status().counters.generated_tokens
    with unread_stream(patient):
        decode.wait_status(lambda s: s.counters.generated_tokens > before + 64 * 150, "a backlog")
        chunks = events(patient.post(**LONG, stream=True))
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected
        assert decode.get("/readyz").ok and patient.get("/readyz").ok
    with unread_stream(strict.wait_ready()):
        wait_for(lambda: "status=499" in strict.log, "the router to drop its client")
        decode.wait_idle()

    with socket.create_connection((HOST, strict.port), 60) as sock:
        sock.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: r\r\nContent-Length: 9\r\n\r\n{")
        assert b" 408 " in sock.recv(100)
    with socket.create_connection((HOST, strict.port), 60) as sock:
        sock.sendall(b"POST /v1/comp")
        assert sock.recv(100) == b""


def test_unsent_output_is_bounded(tiny_model, keep):
    pod = keep(ModelPod(tiny_model, max_sequences=65, args=["--backlog-mib=2"])).wait_ready()
    response = pod.post(**LONG, n=64, logprobs=20)
    assert response.status_code == 400 and "fewer logprobs" in response.text
    assert pod.post(**LONG, n=64).ok and pod.post(**LONG, logprobs=20).ok

    before = pod.status()
    with unread_stream(pod):
        wait_for(lambda: counted(pod, before).generated_tokens, "the stream to begin")
        pod.wait_idle()
        assert counted(pod, before).generated_tokens < 64 * LONG["max_tokens"]
        assert pod.post(**LONG).ok

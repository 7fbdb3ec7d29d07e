"""SGLang's sidecar, in the cases that only its stand-in can make, or that take many starts."""

from contextlib import ExitStack
from functools import partial

import pytest

from pdserve_runtime.web.record import cause_in
from tests.support.pods import JSON_LOGS, Router, counted
from tests.support.sglang_pods import SglangPod
from tests.support.vllm_pods import answer_of, canary, secret

CHAT = "/v1/chat/completions"
EITHER_WAY = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


@pytest.fixture(scope="module")
def pods(tiny_model):
    new = partial(SglangPod, tiny_model, settings={"meeting_seconds": 3, "max_waiting": 1})
    with ExitStack() as stack:
        made = [stack.enter_context(new(role)) for role in ("prefill", "prefill", "decode")]
        yield [pod.wait_ready() for pod in made]


@pytest.fixture
def route():
    with ExitStack() as stack:
        yield lambda *pods: stack.enter_context(Router(*pods, env=JSON_LOGS)).wait_pods(*pods)


def test_the_canary_fails_on_kv_that_is_wrong_or_does_not_come(pods):
    prefill, _, decode = pods
    with decode.switched("garble"):
        assert "where prefill's KV gives" in canary(prefill, decode).error
    with prefill.switched("no-channel"):
        assert "Decode transfer failed" in canary(prefill, decode).error
    result = canary(prefill, decode)
    assert (result.error, result.unchecked) == (None, None)


def test_only_prefill_renders_a_chat(pods, route):
    prefill, _, decode = pods
    ask = partial(route(prefill, decode).post, CHAT, messages=[{"role": "user", "content": "Hi"}])
    expected = ask(cache_salt="before").json()
    with decode.switched("midnight"):
        answer = ask(cache_salt="after").json()
    assert (answer["choices"], answer["usage"]) == (expected["choices"], expected["usage"])


def test_a_chat_template_with_stop_strings_of_its_own_is_refused(tiny_model, tmp_path):
    (template := tmp_path / "chat.json").write_text('{"stop_str": "<end>"}')
    with SglangPod(tiny_model, args=[f"--chat-template={template}"]) as pod:
        cause = pod.wait_cause()
    assert cause.reason == "InvalidConfig" and "must name a .jinja file" in cause.message


@EITHER_WAY
def test_a_failed_transfer_is_tried_from_another_prefill_pod(pods, route, stream):
    router = route(*pods)
    body = pods[0].become_preferred(router)
    with pods[0].switched("no-channel"):
        assert "lemon" in answer_of(router.post(**body, stream=stream))
    assert router.counts() == {"prefill_retries": 1}


@EITHER_WAY
def test_with_no_other_pod_the_client_gets_an_error_and_the_log_its_cause(pods, route, stream):
    prefill, _, decode = pods
    router, before = route(prefill, decode), decode.status()
    with prefill.switched("no-channel"):
        failure = router.post(**secret("lemon", stream=stream))
    assert (failure.status_code, failure.json()["error"]["code"]) == (500, "hand_off_failed")
    assert "Decode transfer failed" in router.request_line(failure.headers["X-Request-Id"])["error"]
    assert "KVTransferError" not in failure.text and not counted(decode, before).pulls_done
    assert counted(decode, before).pulls_failed


@pytest.mark.parametrize("switch", ["abort", "interrupt"])
def test_an_answer_that_the_engine_gives_up_does_not_pass_for_a_whole_one(pods, switch):
    prefill, _, decode = pods
    with decode.switched(switch):
        whole = decode.leg(prefill, "/v1/completions", secret("lemon"), {})
        stream = decode.leg(prefill, "/v1/completions", secret("lemon", stream=True), {})
    assert whole.status_code == 502 and "[DONE]" not in stream.text


@pytest.mark.parametrize(("role", "missing"), [(0, "decode"), (2, "prefill")])
def test_a_leg_that_comes_alone_ends_and_reaches_no_engine(pods, role, missing):
    pod, attempt = pods[role], pods[2].attempt(pods[0])
    before = pod.prompt_tokens()
    failure = pod.post(**secret("lemon"), **attempt)
    assert failure.status_code == 500
    assert f"the {missing} leg did not come in 3 s" in cause_in(failure.headers)
    assert pod.prompt_tokens() == before


def test_past_its_capacity_a_decode_pod_has_requests_turned_away(pods, route):
    prefill, _, decode = pods
    router = route(prefill, decode)
    with decode.switched("hold-stream"), router.full_queue(9, **secret("lemon")):
        assert router.counts() == {"rejections": 1}
        decode.wait_status(lambda status: status.sequences == 9, "the pod to be full")
        refusal = (other := route(prefill, decode)).post(**secret("lemon"))
        assert refusal.status_code == 429
        line = other.request_line(refusal.headers["X-Request-Id"])
        assert "decode_pod" in line and "prefill_pod" not in line, "no prefill leg was sent"
    decode.wait_status(lambda status: not status.sequences, "the places to be given up")

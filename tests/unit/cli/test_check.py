"""The verdicts of `pdserve check`, for states that a test cluster does not readily show."""

import json
from itertools import product
from types import SimpleNamespace

import pytest

from pdserve_cli.check import answers, state
from pdserve_cli.check.canaries import canary_outcomes, rounds
from pdserve_cli.check.client import Client, Prompt, read_answer
from pdserve_cli.check.target import ModelPod
from pdserve_cli.check.transfer import Reading, best_of, judge, window_between
from pdserve_cli.check.verdicts import Verdict, failed, not_proved, proved
from pdserve_cli.status.cluster import PodError, Reply
from pdserve_operator.api.names import CACHE_READY_GATE, ROLE_LABEL, TRANSFER_GATE
from pdserve_runtime.contract import ENGINES, CacheStatus, Counters, PodStatus, RouterStatus
from tests.unit.cli.test_status_command import command, kubeconfig

PROVED, NOT_PROVED, FAILED = Verdict


def model_pod(role="decode", *, weights="a", incarnation="1", gate="Verified", **fields):
    reasons = {"Ready": "", CACHE_READY_GATE: "CacheReady", TRANSFER_GATE: gate}
    conditions = [{"type": t, "status": "True", "reason": r} for t, r in reasons.items()]
    pod = {
        "metadata": {"name": role, "namespace": "a", "labels": {ROLE_LABEL: role}},
        "spec": {"readinessGates": [{"conditionType": CACHE_READY_GATE}]},
        "status": {"conditions": conditions},
    }
    cache = CacheStatus(
        incarnation=incarnation,
        fingerprint=weights,
        identity={"weights": weights},
        dtype="auto",
        block_size=16,
        transport="nixl",
    )
    fixed = {"version": "1", "engine": "vllm", "abilities": ENGINES["vllm"], "revision": "r"}
    status = PodStatus(role=role, phase="Ready", stage="serving", cache=cache, **fixed | fields)
    return ModelPod(pod, status, cache)


def stand_in_target(answer):
    """A cluster whose pods answer with `answer(pod's name, path, body)`."""

    def ask(pod, path, *, post, **_):
        status, body = answer(pod["metadata"]["name"], path, post and json.loads(post))
        return Reply(status, body if isinstance(body, bytes) else json.dumps(body).encode())

    cluster = SimpleNamespace(ask=ask)
    return SimpleNamespace(cluster=cluster, seconds=30, pod_key=b"key", min_handoff_chars=0)


def stand_in_client(say):
    """A client of a router whose text is `say(pod's name, body)`. None is a 400."""

    def answer(name, _, body):
        if (text := say(name, body)) is None:
            return 400, {"error": {"message": "refused"}}
        chunk = json.dumps({"choices": [{"text": text, "finish_reason": "length"}]})
        return 200, (f"data: {chunk}\n\ndata: [DONE]\n\n" if body["stream"] else chunk).encode()

    return Client(stand_in_target(answer), {"metadata": {"name": "router"}}, b"", "model")


def verdicts(outcomes):
    return [outcome.verdict for outcome in outcomes]


@pytest.mark.parametrize("reason", ["NotChecked", "NoPeer"])
def test_a_gate_that_opened_without_a_canary_is_not_proved(reason):
    good, doubted = state.gate_outcomes([model_pod("prefill").pod, model_pod(gate=reason).pod])
    assert good.verdict is PROVED and good.text.startswith("1 model pod ")
    assert doubted.verdict is NOT_PROVED and f"decode: its gate is open as {reason}" in doubted.text


def test_fingerprints_are_compared_within_a_revision():
    prefill = model_pod("prefill")
    (outcome,) = state.fingerprint_outcomes([prefill, model_pod(weights="b")])
    assert outcome == failed("prefill and decode differ in weights (a against b)")
    rollout = [prefill, model_pod(), model_pod(weights="b", revision="next")]
    assert verdicts(state.fingerprint_outcomes(rollout)) == [PROVED, NOT_PROVED]


@pytest.mark.parametrize(("prefills", "decodes"), [("a", "x"), ("ab", "vwxyz"), ("abcd", "xy")])
def test_every_pair_meets_once_and_no_pod_twice_in_a_round(prefills, decodes):
    found = list(rounds(list(prefills), list(decodes)))
    assert sorted(pair for pairs in found for pair in pairs) == list(product(prefills, decodes))
    assert all(len({pod for pair in pairs for pod in pair}) == 2 * len(pairs) for pairs in found)


@pytest.mark.parametrize(
    ("result", "verdict", "words"),
    [
        ((200, {"incarnation": "1"}), PROVED, "1 of 1 pair"),
        ((200, {"incarnation": "1", "unchecked": "one answer to all"}), NOT_PROVED, "one answer"),
        ((200, {"incarnation": "1", "error": "no route"}), FAILED, "to decode: no route"),
        ((200, b"<html>"), FAILED, "no CanaryResult"),
        ((503, {"error": {"message": "draining"}}), FAILED, "decode answered 503: draining"),
    ],
)
def test_a_canary_proves_only_what_it_checked(result, verdict, words):
    offer = {"host": "127.0.0.1", "port": 1, "incarnation": "1", "lease": ""}
    target = stand_in_target(lambda name, *_: (200, offer) if name == "prefill" else result)
    (outcome,) = canary_outcomes(target, [model_pod("prefill"), model_pod()])
    assert outcome.verdict is verdict and words in outcome.text


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not with"),
        (b'data: {"choices": [{"text": "a"}]}\n\n', "not with"),
        (b'data: {"error": {"code": "stream_lost"}}\n\ndata: [DONE]\n\n', "stream_lost"),
        (b"data: [DONE]\n\n", "no completion"),
        (b"data: 3\n\ndata: [DONE]\n\n", "no completion"),
    ],
)
def test_a_broken_stream_is_named(body, words):
    with pytest.raises(PodError, match=words):
        read_answer(Reply(200, body), stream=True)


def test_the_prompt_shrinks_to_fit_and_a_model_with_no_chat_gets_completions():
    client = stand_in_client(lambda _, body: "" if 0 < len(body.get("prompt", "")) < 500 else None)
    prompt, why_no_chat = client.fitting_prompt()
    assert (prompt.chat, prompt.sentences) == (False, 7) and "400: refused" in why_no_chat
    with pytest.raises(PodError, match="even the shortest"):
        stand_in_client(lambda *_: None).fitting_prompt()


@pytest.mark.parametrize(
    ("recalls", "verdict"),
    [
        (lambda name, body: True, PROVED),
        (lambda name, body: False, NOT_PROVED),
        (lambda name, body: name == "decode", FAILED),
        (lambda name, body: not body["stream"], FAILED),
    ],
)
def test_a_lost_code_fails_only_if_decode_alone_finds_it(recalls, verdict):
    client = stand_in_client(lambda name, body: body["prompt"] if recalls(name, body) else "no")
    assert verdicts(answers.recall_outcomes(client, Prompt(False, 1), model_pod())) == [verdict]


@pytest.mark.parametrize(
    ("start", "engine", "verdict"),
    [("<think>", "vllm", PROVED), ("Well", "fastdeploy", PROVED), ("Well", "vllm", NOT_PROVED)],
)
def test_a_long_answer_is_asked_for_if_the_model_reasons_or_a_miss_fails(start, engine, verdict):
    client = stand_in_client(lambda _, body: body["prompt"] if body["max_tokens"] > 100 else start)
    decode = model_pod(abilities=ENGINES[engine])
    assert verdicts(answers.recall_outcomes(client, Prompt(False, 1), decode)) == [verdict]


@pytest.mark.parametrize(
    ("say", "revisions", "verdict"),
    [
        (lambda _, body: "same", 1, PROVED),
        (lambda _, body: "", 1, NOT_PROVED),
        (lambda _, body: str(body["stream"]), 1, FAILED),
        (lambda _, body: str(body["stream"]), 2, NOT_PROVED),
        (lambda _, body: f"{body['stream']} {body['prompt']}", 1, NOT_PROVED),
    ],
)
def test_a_stream_must_agree_with_a_whole_answer(say, revisions, verdict):
    found = answers.stream_outcomes(stand_in_client(say), Prompt(False, 1), revisions=revisions)
    assert verdicts(found) == [verdict]


def test_each_adapter_is_asked_by_its_name():
    client = stand_in_client(lambda _, body: "yes" if body["model"] == "good" else None)
    pods = [model_pod(adapters=["good", "bad"])]
    bad, good = answers.adapter_outcomes(client, Prompt(False, 1), pods)
    assert bad.verdict is FAILED and bad.text.startswith("bad: ")
    assert good == proved("good answered 'yes'")


def reading(*, left=0, incarnation="1", is_whole=True, **gained):
    """The counters start at 50, so that only their gain may count."""
    counters = Counters(**{name: 50 + gained.get(name, 0) for name in Counters.model_fields})
    router = RouterStatus(pods=[], counters={"recomputes": 50 + left})
    return Reading([model_pod(incarnation=incarnation, counters=counters)], router, is_whole)


BUSY = {"pulls_done": 40, "prompt_tokens_pulled": 9000, "prompt_tokens_computed": 700}


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        (reading(pulls_done=1, prompt_tokens_pulled=399), PROVED),
        (reading(**BUSY), PROVED),
        (reading(), FAILED),
        (reading(left=1), FAILED),
        (reading(pulls_done=1, prompt_tokens_pulled=20), FAILED),
        (reading(**BUSY, pulls_failed=1), FAILED),
        (reading(**BUSY, left=1), NOT_PROVED),
        (reading(**BUSY, incarnation="2"), NOT_PROVED),
        (reading(is_whole=False), NOT_PROVED),
    ],
)
def test_other_clients_pulls_do_not_stand_in_for_ours(after, verdict):
    assert judge(window_between(reading(), after, 400)).verdict is verdict


def test_a_failure_is_never_dropped_for_a_later_try():
    assert verdicts(best_of([failed("a"), not_proved("b"), proved("c")])) == [PROVED, NOT_PROVED]
    assert best_of([failed("a"), not_proved("b")]) == [failed("a")]


@pytest.mark.parametrize(("name", "words"), [("chat", "cannot reach"), ("", "NAME must be")])
def test_a_check_that_cannot_begin_fails_with_the_cause(tmp_path, name, words):
    result = command("kubectl-pd", "-n", "a", "check", name, files=kubeconfig(tmp_path, "dev"))
    assert result.returncode == 1 and result.stderr.startswith(words)

"""The router treats a pod by what its status says it can do, whatever its engine is called."""

import asyncio
import uuid

import pytest
from aiohttp import web

from tests.support.pods import HOST
from tests.unit.runtime.router.stand_in_pods import LEASE, PUSH_ADDRESS, StandInPod, routing

IN_TURN_PODS = {
    "of 0.1.0": {"engine": "builtin"},
    "of an unknown engine": {"engine": "novel", "abilities": {"dispatch": "InTurn"}},
}
AT_ONCE_PODS = {
    "of 0.1.0": {"engine": "fastdeploy"},
    "of an unknown engine": {"engine": "novel", "abilities": {"dispatch": "AtOnce"}},
}
INTERNAL = ["kv_transfer_params", "pdserve_resume", "disaggregate_info", "request_id", "metadata"]
FORGED = dict.fromkeys(INTERNAL, "forged")


def pair(**fields):
    return StandInPod("prefill", **fields), StandInPod("decode", **fields)


def novel_pair(**abilities):
    return pair(engine="novel", abilities=abilities, push_address=PUSH_ADDRESS)


def ask(*pods, **body):
    """The status and text of one answer through these pods, and the router's counters."""

    async def scenario():
        async with routing(*pods) as client:
            return *await client.post(**body), client.counts()

    return asyncio.run(scenario())


@pytest.mark.parametrize("fields", IN_TURN_PODS.values(), ids=IN_TURN_PODS)
def test_in_turn_pods_get_a_request_for_a_lease_and_then_that_lease(fields):
    prefill, decode = pair(**fields)
    status, text, counts = ask(prefill, decode, max_tokens=9, **FORGED)
    assert (status, counts) == (200, {}) and "decode" in text

    (body,) = prefill.bodies
    wish = body.pop("kv_transfer_params")
    assert wish["do_remote_decode"] and wish["lease_name"] and not wish["do_remote_prefill"]
    limits = {"max_tokens": 1, "max_completion_tokens": None, "min_tokens": None}
    assert body == {"prompt": "a", "stream": False} | limits
    assert decode.bodies == [{"prompt": "a", "max_tokens": 9, "kv_transfer_params": LEASE}]


@pytest.mark.parametrize("fields", AT_ONCE_PODS.values(), ids=AT_ONCE_PODS)
def test_at_once_pods_get_one_body_that_names_them_both(fields):
    prefill, decode = pair(**fields, push_address=PUSH_ADDRESS)
    status, text, counts = ask(prefill, decode, **FORGED)
    assert (status, counts) == (200, {}) and "decode" in text

    assert prefill.bodies == decode.bodies
    (body,) = decode.bodies
    assert uuid.UUID(body.pop("request_id"))
    assert body.pop("disaggregate_info") == {
        "prefill_ip": HOST,
        "decode_ip": HOST,
        "prefill_connector_port": "1",
        "decode_connector_port": "1",
        "decode_device_ids": ["0", "1"],
        "decode_rdma_ports": ["2", "3"],
        "decode_tp_size": 2,
        "transfer_protocol": "rdma",
    }
    assert body == {"prompt": "a", "model": "tiny"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"abilities": {"dispatch": "Relayed", "decodesAlone": True}}, "'Relayed' is unknown"),
        ({}, "dispatch '' is unknown"),
        ({"abilities": {"dispatch": "AtOnce"}}, "it names no address to push KV to"),
    ],
)
def test_a_pod_that_the_router_cannot_speak_to_is_not_used(fields, words, caplog):
    prefill, decode = pair(engine="novel", **fields)
    assert ask(prefill, decode, model="tiny")[0] == 503
    assert not prefill.bodies and not decode.bodies
    assert f"pod {decode.address}: " in caplog.text and words in caplog.text


@pytest.mark.parametrize("dispatch", ["InTurn", "AtOnce"])
def test_only_a_pod_that_decodes_alone_is_used_without_a_prefill_pod(dispatch):
    _, able = novel_pair(dispatch=dispatch, decodesAlone=True)
    status, _, counts = ask(able)
    assert (status, counts, able.bodies) == (200, {"recomputes": 1}, [{"prompt": "a"}])

    status, text, _ = ask(novel_pair(dispatch=dispatch)[1])
    assert status == 503 and "no prefill pod is ready" in text


@pytest.mark.parametrize(
    ("alone", "expected"), [(True, (200, {"recomputes": 1})), (False, (502, {"failures": 1}))]
)
def test_only_a_pod_that_decodes_alone_makes_up_for_a_lost_prefill(alone, expected):
    prefill, decode = novel_pair(dispatch="InTurn", decodesAlone=alone)
    prefill.answer = lambda: web.Response(status=502)
    status, _, counts = ask(prefill, decode)
    assert (status, counts) == expected
    assert decode.bodies == [{"prompt": "a"}] * alone


@pytest.mark.parametrize("dispatch", ["InTurn", "AtOnce"])
def test_a_stream_is_not_carried_on_unless_the_pod_says_it_can_be(dispatch):
    prefill, decode = novel_pair(dispatch=dispatch)
    decode.answer = lambda: web.Response(text="data: {}\n\n", content_type="text/event-stream")
    status, text, counts = ask(prefill, decode, stream=True)
    assert (status, counts, len(decode.bodies)) == (200, {"failures": 1}, 1)
    assert text.startswith("data: {}\n\n") and '"code":"stream_lost"' in text


@pytest.mark.parametrize("dispatch", ["InTurn", "AtOnce"])
def test_a_stream_is_carried_on_from_its_notes_if_the_pod_says_it_can_be(dispatch):
    prefill, decode = novel_pair(dispatch=dispatch, resumesStreams=True)
    parts = iter([":0 17\ndata: {}\n\n", ":end\ndata: [DONE]\n\n"])
    headers = {"Content-Type": "text/event-stream", "X-Pdserve-Origin": "e30="}
    decode.answer = lambda: web.Response(body=next(parts).encode(), headers=headers)
    assert ask(prefill, decode, stream=True) == (
        200,
        "data: {}\n\ndata: [DONE]\n\n",
        {"resumes": 1},
    )
    assert decode.bodies[1]["pdserve_resume"]["sent"] == {
        "0": {"tokens": [17], "finished": False, "text_bytes": 0}
    }

import asyncio
from contextlib import aclosing

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from pdserve_operator.readiness.calls import reports
from pdserve_operator.readiness.gate import (
    Gate,
    Unreachable,
    as_condition,
    current_gate,
    wanted_gate,
)
from pdserve_runtime.contract import PodStatus
from tests.unit.operator.builders import pod, report


def opened(**container):
    """A pod whose gate was opened for incarnation "one" in its first container."""
    condition = as_condition(wanted_gate(pod(), report("one")), pod(), "then")
    return pod(conditions=[condition], container=container)


def test_the_gate_mirrors_the_signal():
    assert wanted_gate(pod(), report()) == (False, "CacheNotReady", "allocating")
    assert current_gate(opened()) == (True, "CacheReady", "incarnation one in container aaaa")
    assert wanted_gate(opened(), report("one")) == current_gate(opened())
    assert not wanted_gate(opened(), report()).ready


def test_a_new_incarnation_is_a_transition():
    condition = as_condition(wanted_gate(opened(), report("two")), opened(), "now")
    assert "incarnation two" in condition["message"]
    assert condition["lastTransitionTime"] == "now"


def test_a_gate_that_another_release_worded_is_read_by_its_ids():
    worded = Gate(True, "CacheReady", "container aaaa holds cache (one).")
    found = pod(conditions=[as_condition(worded, pod(), "then")])
    for news in (None, Unreachable("no answer"), report("one")):
        assert wanted_gate(found, news) == worded
    assert wanted_gate(found, report("on")) != worded


def test_a_pod_of_an_unknown_engine_is_read_by_what_it_says_it_can_do():
    sent = report("one").model_dump() | {"engine": "later", "abilities": {"movesCanary": True}}
    status = PodStatus.model_validate(sent)
    assert (status.abilities.moves_canary, status.abilities.decodes_alone) == (True, False)
    assert wanted_gate(pod(), status).ready


def test_the_gate_closes_when_the_container_stops():
    assert not wanted_gate(opened(state={"waiting": {}}), None).ready


def test_silence_keeps_the_gate_open_only_for_the_same_container():
    silence = Unreachable("no answer")
    assert wanted_gate(opened(), silence).ready
    for news in (silence, None):
        assert not wanted_gate(opened(containerID="containerd://bbbb"), news).ready


def test_silence_does_not_hide_the_cause_that_a_supervisor_gave():
    def after_silence(gate):
        return wanted_gate(pod(conditions=[as_condition(gate, pod(), "then")]), Unreachable("gone"))

    cause = Gate(False, "ModelNotFound", "/models/absent is not a folder")
    assert after_silence(cause) == cause
    assert after_silence(wanted_gate(pod(), report())).reason == "Unreachable"


def first_reports(handler, count):
    async def collect():
        app = web.Application()
        app.router.add_get("/status", handler)
        async with (
            asyncio.timeout(10),
            Server(app) as server,
            aiohttp.ClientSession() as session,
            aclosing(reports(session, server.host, server.port)) as stream,
        ):
            return [await anext(stream) for _ in range(count)]

    return asyncio.run(collect())


def test_polling_waits_on_the_last_version_and_starts_afresh_after_a_failure():
    answers, asked = [report(), report("one"), None, report("two")], []

    async def handler(request):
        asked.append(request.query.get("after"))
        answer = answers[len(asked) - 1]
        return web.Response(text=answer.model_dump_json()) if answer else web.Response(status=500)

    seen = first_reports(handler, 4)
    assert seen == [answer or Unreachable("it answered 500") for answer in answers]
    assert asked == [None, "v-None", "v-one", None]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ({"text": "<html>"}, "not a pdserve status"),
        ({"text": " " * 2**20}, "over 262144 bytes"),
        ({"status": 302, "headers": {"Location": "/elsewhere"}}, "answered 302"),
    ],
)
def test_a_strange_answer_opens_no_gate(answer, cause):
    async def handler(_):
        return web.Response(**answer)

    (seen,) = first_reports(handler, 1)
    assert cause in seen.cause
    assert not wanted_gate(pod(), seen).ready

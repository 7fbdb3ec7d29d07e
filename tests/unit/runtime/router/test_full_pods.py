"""A decode pod that other routers have filled is spared the refusals of a crowd."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from pdserve_runtime.router import pods
from pdserve_runtime.web.errors import overloaded
from pdserve_runtime.web.places import HELD_HEADER
from tests.unit.runtime.router.stand_in_pods import PUSH_ADDRESS, StandInPod, routing

CAPACITY = 16


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(pods, "time", clock)
    return clock


def hold(pod, sequences, *, refuses=True):
    def answer():
        response = overloaded("no room").response() if refuses else web.json_response({})
        if sequences is not None:
            response.headers[HELD_HEADER] = str(sequences)
        return response

    pod.answer = answer
    return pod


def decode_pod(held, **how):
    return hold(StandInPod("decode", capacity=CAPACITY), held, **how)


async def statuses(client, count, **body):
    return [(await client.post(**body))[0] for _ in range(count)]


def test_a_full_pod_is_asked_once_in_each_pause_and_used_again_when_it_has_room(clock):
    async def run():
        async with routing(pod := decode_pod(CAPACITY)) as client:
            for asked in (1, 2):
                assert await statuses(client, 50) == [429] * 50
                assert len(pod.bodies) == asked
                clock.now += pods.FULL_SECONDS
            hold(pod, 1, refuses=False)
            assert await statuses(client, 3) == [200] * 3
            assert client.counts()["rejections"] == 100

    asyncio.run(run())


def test_requests_go_to_a_pod_with_room_meanwhile():
    async def run():
        full, roomy = decode_pod(CAPACITY), decode_pod(1, refuses=False)
        async with routing(full, roomy) as client:
            assert await statuses(client, 50) == [200] * 50
            assert len(full.bodies) <= 1

    asyncio.run(run())


def test_a_smaller_request_that_fits_is_sent_and_its_answer_does_not_end_the_pause():
    async def run():
        async with routing(pod := decode_pod(CAPACITY - 3)) as client:
            assert await statuses(client, 2, n=4) == [429] * 2
            assert len(pod.bodies) == 1
            hold(pod, 0, refuses=False)
            assert await statuses(client, 1, n=3) == [200]
            assert await statuses(client, 1, n=4) == [429]

    asyncio.run(run())


@pytest.mark.parametrize("held", [0, 2, None], ids=["idle", "another limit", "release 0.1.0"])
def test_a_refusal_that_shows_no_full_queue_keeps_no_request_from_the_pod(held):
    async def run():
        async with routing(pod := decode_pod(held)) as client:
            assert await statuses(client, 5) == [429] * 5
            assert len(pod.bodies) == 5

    asyncio.run(run())


def test_a_request_that_has_lost_its_prefill_pod_is_not_turned_away_by_the_pause():
    faulty = StandInPod("prefill", "fastdeploy", push_address=PUSH_ADDRESS | {"connectorPort": 9})
    sound = StandInPod("prefill", "fastdeploy", push_address=PUSH_ADDRESS)
    decode = StandInPod("decode", "fastdeploy", push_address=PUSH_ADDRESS, capacity=CAPACITY)

    async def wait_for_ever():
        yield await asyncio.Event().wait()

    def answer_once_kv_has_come():
        has_kv = decode.bodies[-1]["disaggregate_info"]["prefill_connector_port"] != "9"
        return web.json_response({}) if has_kv else web.Response(body=wait_for_ever())

    async def run():
        async with routing(faulty, sound, decode) as client:
            known = {pod.address: pod for pod in client.pods.serving()}

            def fail_while_another_request_is_refused():
                known[decode.address].held = CAPACITY
                known[decode.address].found_full()
                return web.Response(status=502)

            faulty.answer = fail_while_another_request_is_refused
            decode.answer = answer_once_kv_has_come
            with known[sound.address].busy():  # so that the faulty pod is tried first
                assert await statuses(client, 2) == [200, 429]
            assert client.counts() == {"prefill_retries": 1, "rejections": 1}

    asyncio.run(run())

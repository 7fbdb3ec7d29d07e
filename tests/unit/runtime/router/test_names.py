"""The router learns the served names from its pods, and remembers them while the pods are away."""

import asyncio

import pytest

from pdserve_runtime.router import pods as following
from tests.unit.runtime.router.stand_in_pods import StandInPod, routing


@pytest.fixture(autouse=True)
def no_gap(monkeypatch):
    monkeypatch.setattr(following, "GAP_SECONDS", 0)


async def codes(client, *names):
    return [(await client.post(model=name))[0] for name in names]


def test_no_name_is_unknown_until_one_is_known():
    async def scenario():
        async with routing() as client:
            assert await codes(client, "any") == [503] and await client.models() == []

    asyncio.run(scenario())


def test_the_last_name_outlasts_an_outage_of_any_length(monkeypatch):
    monkeypatch.setattr(following, "FORGET_SECONDS", 0)

    async def scenario():
        async with routing(pod := StandInPod("decode")) as client:
            assert await codes(client, "tiny", "other", ["tiny"]) == [200, 404, 404]
            await client.list_pods()
            assert await codes(client, "tiny", "other") == [503, 404]
            assert await client.models() == ["tiny"]
            await client.list_pods(pod)
            assert await codes(client, "tiny") == [200]

    asyncio.run(scenario())


def test_a_name_that_was_rolled_away_is_first_down_and_then_forgotten(monkeypatch):
    monkeypatch.setattr(following, "FORGET_SECONDS", 600)

    async def scenario():
        old, new = (StandInPod("decode", servedName=name) for name in ("old", "new"))
        async with routing(old, new) as client:
            assert await client.models() == ["new", "old"]
            await client.list_pods(new)
            assert await codes(client, "old", "new") == [503, 200]
            assert await client.models() == ["new"]

            monkeypatch.setattr(following, "FORGET_SECONDS", 0)
            await client.list_pods(new)
            assert await codes(client, "old", "new") == [404, 200]
            await client.list_pods()
            assert await client.models() == ["new"], "nothing is kept of the old name"

    asyncio.run(scenario())

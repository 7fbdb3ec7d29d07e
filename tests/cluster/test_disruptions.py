"""Real pods leave a deployment in every way, and its clients notice nothing."""

import pytest

from pdserve_operator.objects import name_of, uid_of
from tests.cluster.cluster import wait_for
from tests.cluster.load import Load
from tests.cluster.workspace import OWNER, tiny_manifest

ROLES = ("prefill", "decode", "router")
PROMPT = "a prompt that fills a few blocks of the cache"


@pytest.fixture(scope="module")
def doubled(shared_space):
    roles = {role: {"replicas": 2} for role in ROLES}
    shared_space.apply(tiny_manifest(cache={"dtype": "auto"}, **roles))
    yield shared_space
    shared_space.clear()


@pytest.fixture
def space(doubled):
    doubled.edit(**{role: {"replicas": 2} for role in ROLES})
    doubled.wait_serving()
    return doubled


def wait_gone(space, pods):
    uids = set(map(uid_of, pods))
    wait_for("the pods to end", lambda: uids.isdisjoint(map(uid_of, space.children("pods"))))


def lease(space, prefill):
    body = {"prompt": PROMPT, "kv_transfer_params": {"do_remote_decode": True}}
    return call(space, prefill, body)["kv_transfer_params"]


def call(space, pod, body):
    url = f"http://{pod['status']['podIP']}:8000/v1/completions"
    answer = space.http.post(url, json=body | {"temperature": 0}, timeout=60)
    assert answer.ok, answer.text
    return answer.json()


def test_an_eviction_of_each_role(space, models):
    victims = [space.pods(role)[0] for role in ROLES]
    with Load(space, models):
        for pod in victims:
            wait_for("the budget to allow it", lambda pod=pod: space.evict(pod))
        wait_gone(space, victims)


def test_a_forced_delete_of_prefill_and_decode(space, models):
    victims = [name_of(space.pods(role)[0]) for role in ("prefill", "decode")]
    with Load(space, models) as load:
        space.kubectl("delete", "pods", *victims, "--force", "--grace-period=0")
        wait_for("their endpoints to go", lambda: space.ready_endpoints().isdisjoint(victims))
        load.wait_for_more(20)


def test_a_restart_on_the_same_address_refuses_old_leases_and_restarts_nothing_else(space, models):
    def restarts():
        return {
            name_of(p): p["status"]["containerStatuses"][0]["restartCount"] for p in space.pods()
        }

    prefill, decode = space.pods("prefill")[0], space.pods("decode")[0]
    before, stale = restarts(), lease(space, prefill)
    expected = call(space, decode, {"prompt": PROMPT})["choices"]
    with Load(space, models):
        for pod in (prefill, decode):
            space.signal(pod, OWNER, "SIGKILL")
    after = before | {name_of(pod): before[name_of(pod)] + 1 for pod in (prefill, decode)}
    wait_for("both restarts", lambda: restarts() == after)
    wait_for("every pod", lambda: space.ready_endpoints() == after.keys())

    for ticket, outcome in ((stale, "pullsFailed"), (lease(space, prefill), "pullsDone")):
        assert (
            call(space, decode, {"prompt": PROMPT, "kv_transfer_params": ticket})["choices"]
            == expected
        )
        assert space.pod_status(decode)["counters"][outcome] == 1
    assert restarts() == after


def test_a_deleted_prefill_pod_stays_until_its_lease_is_pulled(space):
    prefill, decode = space.pods("prefill")[0], space.pods("decode")[0]
    before, ticket = space.pod_status(decode)["counters"], lease(space, prefill)
    space.kubectl("delete", "pod", name_of(prefill), "--wait=false")
    wait_for("the drain", lambda: space.pod_status(prefill)["phase"] == "Draining")
    call(space, decode, {"prompt": PROMPT, "kv_transfer_params": ticket})
    after = space.pod_status(decode)["counters"]
    assert (after["pullsDone"], after["pullsFailed"]) == (
        before["pullsDone"] + 1,
        before["pullsFailed"],
    )
    wait_gone(space, [prefill])


def test_a_scale_down_of_each_role(space, models):
    with Load(space, models):
        space.edit(**{role: {"replicas": 1} for role in ROLES})
        wait_for("three pods to end", lambda: len(space.children("pods")) == 3)

"""The router stops using a pod that leaves its Service, however healthy the pod says it is."""

import itertools
import json
import re

import pytest

from pdserve_operator.objects import name_of
from tests.cluster.api_link import ApiLink
from tests.cluster.cluster import wait_for
from tests.cluster.workspace import tiny_manifest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("discovery")]

GATE = "example.com/in-service"
# SIGTERM comes only after the preStop hook, so with this one a deleted pod stays healthy for 60 s.
LINGERS = {"name": "runtime", "lifecycle": {"preStop": {"exec": {"command": ["sleep", "60"]}}}}
DECODE = {"spec": {"readinessGates": [{"conditionType": GATE}], "containers": [LINGERS]}}


def set_gate(space, pod, status):
    patch = json.dumps({"status": {"conditions": [{"type": GATE, "status": status}]}})
    space.kubectl("patch", "pod", name_of(pod), "--subresource=status", "--patch", patch)


@pytest.fixture(scope="module")
def link(cluster, shared_space):
    with ApiLink(cluster) as link:
        decode = {"replicas": 2, "podTemplate": DECODE}
        manifest = tiny_manifest(prefill={"replicas": 0}, decode=decode, router=link.router_fields)
        shared_space.apply(manifest)
        yield link
        shared_space.clear()


LEAVINGS = {
    "not ready": lambda space, pod: set_gate(space, pod, "False"),
    "relabelled": lambda space, pod: space.kubectl(
        "label", "pod", name_of(pod), "pdserve.dev/role-"
    ),
    "evicted": lambda space, pod: wait_for("the eviction", lambda: space.evict(pod)),
    "forced": lambda space, pod: space.kubectl("delete", "pod", name_of(pod), "--force"),
}


@pytest.mark.parametrize(
    ("leaving", "watch"), [("not ready", "cut"), *((how, "whole") for how in LEAVINGS)]
)
def test_no_request_reaches_a_pod_that_left(shared_space, link, leaving, watch):
    space = shared_space
    for pod in wait_for("two pods", lambda: len(pods := space.pods("decode")) == 2 and pods):
        set_gate(space, pod, "True")
    space.wait_serving()
    victim, (router,) = space.pods("decode")[0], space.pods("router")
    address = f"{victim['status']['podIP']}:8000"
    assert address in space.router_status(router)["pods"]
    before = space.pod_status(victim)["counters"]

    if watch == "cut":
        link.cut()
    LEAVINGS[leaving](space, victim)
    wait_for(
        "the router to drop it", lambda: address not in space.router_status(router)["pods"], 90
    )
    for _ in range(8):
        space.complete()
    heard = re.findall(f'pod {address}: ([^"]*)', space.kubectl("logs", name_of(router)).stdout)
    assert ("Ready", "no longer a ready endpoint") in itertools.pairwise(heard)
    if leaving != "forced":  # the kubelet ends a force-deleted pod within seconds
        status = space.pod_status(victim)
        assert (status["phase"], status["counters"]) == ("Ready", before)

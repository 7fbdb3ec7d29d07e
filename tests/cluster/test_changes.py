"""Edits to the spec and upgrades of the chart."""

import subprocess
from contextlib import contextmanager

from pdserve_operator.objects import condition_of, uid_of
from tests.cluster.cluster import OPERATOR
from tests.cluster.workspace import tiny_manifest
from tests.unit.operator_tests.builders import REPO


def uids(space, role=None):
    return set(map(uid_of, space.pods(role)))


def test_a_bad_edit_takes_nothing_down_and_the_next_takes_effect(space):
    space.apply(tiny_manifest())
    first_revision = space.wait_serving()["status"]["revision"]
    first_answer, first_pods = space.complete(), uids(space)

    space.edit(model={"name": "/models/absent"})
    stalled = space.wait_reason("ModelNotFound")
    assert condition_of(stalled, "Ready")["status"] == "True"
    assert condition_of(stalled, "Progressing")["status"] == "True"
    assert first_pods < uids(space)
    assert space.complete() == first_answer

    space.edit(model={"name": "/models/other"})
    revision = space.wait_serving()["status"]["revision"]
    assert revision != first_revision
    assert [p["metadata"]["labels"]["pdserve.dev/revision"] for p in space.pods()] == [revision] * 3
    assert len(space.children("replicasets")) == 3
    assert space.complete_from_a_pull() != first_answer


@contextmanager
def chart_upgraded(cluster, setting):
    def helm(*arguments):
        command = ["helm", *arguments, "--namespace=pdserve-system"]
        subprocess.run(command, check=True, timeout=120)
        cluster.kubectl("rollout", "status", *OPERATOR)

    try:
        helm("upgrade", "pdserve", REPO / "charts/pdserve", "--reuse-values", f"--set={setting}")
        yield
    finally:
        helm("rollback", "pdserve")


def test_new_chart_defaults_wait_for_a_restart(cluster, space):
    def selectors():
        return [pod["spec"].get("nodeSelector") for pod in space.pods("decode")]

    space.apply(tiny_manifest(prefill={"replicas": 0}))
    space.wait_serving()
    decode, router = uids(space, "decode"), uids(space, "router")

    with chart_upgraded(cluster, r"modelPods.nodeSelector.kubernetes\.io/os=linux"):
        space.wait_status("the note", lambda s: s.get("pendingDefaults") == ["nodeSelector"])
        assert uids(space) == decode | router

        space.edit(decode={"maxSequences": 2})
        space.wait_serving()
        assert uids(space, "decode").isdisjoint(decode)
        assert uids(space, "router") == router
        assert selectors() == [None]

        space.edit(rollout={"restartedAt": "2026-01-01T00:00:00Z"})
        assert "pendingDefaults" not in space.wait_serving()["status"]
        assert selectors() == [{"kubernetes.io/os": "linux"}]

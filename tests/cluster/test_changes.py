"""Edits to the spec and upgrades of the chart."""

import shutil
from contextlib import contextmanager

import pytest

from pdserve_operator.objects import condition_of, uid_of
from tests.cluster.cluster import OPERATOR
from tests.cluster.workspace import tiny_manifest
from tests.unit.operator.builders import REPO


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
    finished = ("wait", "pd/chat", "--for=condition=Progressing=False", "--timeout=0")
    assert space.kubectl(*finished, check=False).returncode != 0

    space.edit(model={"name": "/models/tiny"})
    assert space.wait_serving()["status"]["revision"] == first_revision
    assert uids(space) == first_pods
    space.kubectl(*finished)

    space.edit(image="localhost/pdserve/absent:1")
    space.wait_failure("ImagePullFailed")
    space.edit(image=None, model={"name": "/models/other"})
    revision = space.wait_serving()["status"]["revision"]
    assert revision != first_revision
    assert [p["metadata"]["labels"]["pdserve.dev/revision"] for p in space.pods()] == [revision] * 3
    assert len(space.children("replicasets")) == 3
    assert space.complete_from_a_pull() != first_answer


@contextmanager
def chart_upgraded(cluster, chart, setting):
    try:
        cluster.helm("upgrade", "pdserve", chart, "--reuse-values", f"--set={setting}", "--wait")
        yield
    finally:
        cluster.helm("rollback", "pdserve")
        cluster.kubectl("rollout", "status", *OPERATOR)


@pytest.fixture
def newer_chart(tmp_path):
    """Its CRD has one more short name."""
    chart = shutil.copytree(REPO / "charts/pdserve", tmp_path / "pdserve")
    crds = chart / "templates/crd.yaml"
    crds.write_text(crds.read_text().replace("    - pd\n", "    - pd\n    - newer\n"))
    return chart


def test_an_upgrade_brings_its_crd_and_replaces_no_pod_until_asked(cluster, space, newer_chart):
    def selectors():
        return [pod["spec"].get("nodeSelector") for pod in space.pods("decode")]

    space.apply(tiny_manifest(prefill={"replicas": 0}))
    space.wait_serving()
    decode, router = uids(space, "decode"), uids(space, "router")

    with chart_upgraded(cluster, newer_chart, r"modelPods.nodeSelector.kubernetes\.io/os=linux"):
        space.wait_status("the note", lambda s: s.get("pendingDefaults") == ["nodeSelector"])
        assert uids(space) == decode | router
        assert "newer" in cluster.request("/apis/pdserve.dev/v1alpha1").text

        space.edit(decode={"maxSequences": 2})
        space.wait_serving()
        assert uids(space, "decode").isdisjoint(decode)
        assert uids(space, "router") == router
        assert selectors() == [None]

        space.edit(rollout={"restartedAt": "2026-01-01T00:00:00Z"})
        assert "pendingDefaults" not in space.wait_serving()["status"]
        assert selectors() == [{"kubernetes.io/os": "linux"}]

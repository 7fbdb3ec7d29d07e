"""Edits to the spec, and to the chart's values. test_upgrade.py covers a new release."""

import json
import shutil
from contextlib import contextmanager

import pytest

from pdserve_operator.api.names import MODEL_ROLES
from pdserve_operator.objects import condition_of, name_of
from tests.cluster.cluster import direct_session, wait_for
from tests.cluster.simulated_pods import simulated_manifest, simulated_pods
from tests.cluster.workspace import tiny_manifest
from tests.unit.operator.builders import REPO

REVISION = "pdserve.dev/revision"
ON_LINUX = {"kubernetes.io/os": "linux"}


@pytest.mark.slow
def test_a_bad_edit_takes_nothing_down_and_the_next_takes_effect(space):
    space.apply(tiny_manifest())
    first_revision = space.wait_serving()["status"]["revision"]
    first_answer, first_pods = space.complete(), space.uids(*MODEL_ROLES)
    routers = space.uids("router")

    space.edit(model={"name": "/models/absent"})
    stalled = space.wait_reason("ModelNotFound")
    assert condition_of(stalled, "Ready")["status"] == "True"
    assert condition_of(stalled, "Progressing")["status"] == "True"
    assert first_pods < space.uids(*MODEL_ROLES) and space.uids("router") == routers
    assert space.complete() == first_answer
    finished = ("wait", "pd/chat", "--for=condition=Progressing=False", "--timeout=0")
    assert space.kubectl(*finished, check=False).returncode != 0

    # New model pods are stuck, and with this edit the API server refuses decode's set as well.
    space.edit(decode={"podTemplate": {"spec": {"noSuchField": True}}})
    space.wait_failure("ChildRejected")
    check_a_new_key_takes_effect(space)
    space.edit(decode={"podTemplate": None})
    space.wait_reason("ModelNotFound")
    assert space.complete() == first_answer
    routers = space.uids("router")

    space.edit(model={"name": "/models/tiny"})
    assert space.wait_serving()["status"]["revision"] == first_revision
    assert space.uids(*MODEL_ROLES) == first_pods
    space.kubectl(*finished)

    space.edit(image="localhost/pdserve/absent:1")
    space.wait_failure("ImagePullFailed")
    space.edit(image=None, model={"name": "/models/other"})
    revision = space.wait_serving()["status"]["revision"]
    assert revision != first_revision
    for role in MODEL_ROLES:
        assert [pod["metadata"]["labels"][REVISION] for pod in space.pods(role)] == [revision]
    assert space.uids("router") == routers
    for obj in space.pods("router") + space.children("replicasets", "router"):
        assert REVISION not in obj["metadata"]["labels"]
    wait_for("the empty sets to go", lambda: len(space.children("replicasets")) == 3)
    assert space.complete_from_a_pull() != first_answer


def check_a_new_key_takes_effect(space):
    """From here on, the test's requests carry the key."""
    (old_router,), url = space.pods("router"), f"{space.url()}/v1/models"
    space.kubectl("create", "secret", "generic", "keys", "--from-literal=token=sesame")
    space.edit(router={"apiKeySecret": {"name": "keys"}})
    wait_for("the old router to end", lambda: not space.get("pods", name_of(old_router)))
    assert direct_session().get(url, timeout=60).status_code == 401
    space.http.close()  # its connection led to the old router
    space.http.headers["Authorization"] = "Bearer sesame"


@contextmanager
def chart_upgraded(cluster, chart, setting):
    """The block starts once an operator with the new values is the only one left."""
    old = set(map(name_of, cluster.find("pods", "pdserve-system")))
    try:
        cluster.helm("upgrade", "pdserve", chart, "--reuse-values", f"--set={setting}")
        wait_for(
            "the old operator to end",
            lambda: old.isdisjoint(map(name_of, cluster.find("pods", "pdserve-system"))),
        )
        yield
    finally:
        cluster.helm("rollback", "pdserve")
        cluster.wait_for_operators()


@pytest.fixture
def newer_chart(tmp_path):
    """Its CRD has one more short name."""
    chart = shutil.copytree(REPO / "charts/pdserve", tmp_path / "pdserve")
    crds = chart / "templates/crd.yaml"
    crds.write_text(crds.read_text().replace("    - pd\n", "    - pd\n    - newer\n"))
    return chart


@pytest.fixture
def simulated(cluster, space):
    with simulated_pods(cluster, space.namespace):
        yield


@pytest.mark.exclusive
def test_new_chart_values_reach_only_sets_made_later(cluster, space, simulated, newer_chart):
    def selectors(role):
        return [pod["spec"].get("nodeSelector") for pod in space.pods(role)]

    space.apply(simulated_manifest())
    revision = space.wait_reason("Serving")["status"]["revision"]
    before = {role: space.uids(role) for role in (*MODEL_ROLES, "router")}

    with chart_upgraded(cluster, newer_chart, r"modelPods.nodeSelector.kubernetes\.io/os=linux"):
        space.wait_status("the note", lambda s: s.get("pendingDefaults") == ["nodeSelector"])
        assert {role: space.uids(role) for role in before} == before
        assert "newer" in cluster.request("/apis/pdserve.dev/v1alpha1").text
        check_a_template_is_repaired_from_its_copy(space)

        space.edit(decode={"maxSequences": 2})
        status = space.wait_reason("Serving")["status"]
        assert (selectors("prefill"), selectors("decode")) == ([None], [ON_LINUX])
        assert space.uids("prefill", "router") == before["prefill"] | before["router"]
        assert (status["revision"], status["pendingDefaults"]) == (revision, ["nodeSelector"])

        space.edit(rollout={"restartedAt": "2026-01-01T00:00:00Z"})
        assert "pendingDefaults" not in space.wait_reason("Serving")["status"]
        assert selectors("prefill") == selectors("decode") == [ON_LINUX]
        assert space.uids().isdisjoint(set.union(*before.values()))


def check_a_template_is_repaired_from_its_copy(space):
    """This operator never saw the set made, and would itself render another template."""
    (before,) = space.children("replicasets", "prefill")
    annotations = before["metadata"]["annotations"]
    assert "pdserve.dev/template" in annotations
    assert not json.loads(annotations["pdserve.dev/defaults"]).get("nodeSelector")
    edit = {"op": "replace", "path": "/spec/template/spec/containers/0/image", "value": "edited"}
    space.patch(f"replicaset/{name_of(before)}", [edit])
    wait_for(
        "the repair", lambda: space.get("replicasets", name_of(before))["spec"] == before["spec"]
    )

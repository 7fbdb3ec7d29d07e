"""An upgrade under load from the previous release's own images and chart, and a rollback.

It acts and looks only through kubectl, helm and HTTP, so it holds for any pair of releases.
hack/pdserve_dev/previous_release.py says which release is the previous one.
"""

import os
from contextlib import suppress
from pathlib import Path

import pytest
import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from pdserve_dev.images import PREVIOUS_TAGS, TAGS
from pdserve_dev.paths import REPO
from pdserve_operator.api.names import MODEL_ROLES
from tests.cluster.cluster import wait_for
from tests.cluster.load import Load
from tests.cluster.workspace import tiny_manifest

pytestmark = [pytest.mark.slow, pytest.mark.exclusive]


def helm_release(cluster, verb, source, tags):
    """Install or upgrade to the chart in the checkout at `source`, with these images."""
    images = [f"--set=image.{name}.tag={tag.rpartition(':')[2]}" for name, tag in tags.items()]
    values = f"--values={source / 'hack/dev-values.yaml'}"
    cluster.helm(*verb.split(), "pdserve", source / "charts/pdserve", values, *images)
    cluster.wait_for_operators()


def check_crds_are_those_of(cluster, source):
    def schemas(crds):
        return {
            (crd["metadata"]["name"], version["name"]): version["schema"]
            for crd in crds
            for version in crd["spec"]["versions"]
            if crd["spec"]["group"] == "pdserve.dev"
        }

    shipped = [yaml.safe_load(file.read_text()) for file in (source / "crds").glob("*.yaml")]
    assert shipped and schemas(cluster.find("customresourcedefinitions")) == schemas(shipped)


@pytest.fixture
def previous_release(cluster):
    """The previous release, installed where nothing of this checkout's is left."""
    source = Path(os.environ["PDSERVE_PREVIOUS_RELEASE"])
    if not source.exists():
        pytest.fail("load the previous release first: `hack/cluster load --previous-release`")
    cluster.helm("uninstall", "pdserve")
    try:
        # An uninstall keeps the CRDs, and the next install would adopt them with their schemas.
        cluster.kubectl("delete", "--filename", REPO / "crds")
        wait_for("the operator to stop", lambda: not cluster.find("pods", "pdserve-system"))
        helm_release(cluster, "install", source, PREVIOUS_TAGS)
        cluster.kubectl("wait", "--for=condition=Established", "--filename", source / "crds")
        check_crds_are_those_of(cluster, source)
        yield
    finally:
        helm_release(cluster, "upgrade --install", REPO, TAGS)


def lives(space, *roles):
    """Each pod's uid with its restarts and container ids. Pods that are ending count too."""
    return {
        pod["metadata"]["uid"]: [
            (container["restartCount"], container.get("containerID"))
            for container in pod["status"].get("containerStatuses", [])
        ]
        for role in roles
        for pod in space.children("pods", role)
    }


def images(pods):
    return [container["image"] for pod in pods for container in pod["spec"]["containers"]]


def model_pods(space):
    return [pod for role in MODEL_ROLES for pod in space.children("pods", role)]


def model_templates(space):
    return {
        replica_set["metadata"]["uid"]: replica_set["spec"]["template"]
        for role in MODEL_ROLES
        for replica_set in space.children("replicasets", role)
    }


def pending_defaults_metric(space):
    """Summed over the operator's pods, since only the leader reports it."""
    wanted = {"namespace": space.namespace, "pd": space.name}.items()
    total = 0
    for pod in space.cluster.find("pods", "pdserve-system"):
        text = space.http.get(f"http://{pod['status']['podIP']}:8080/metrics", timeout=30).text
        total += sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if sample.name == "pdserve_deployment_pending_defaults"
            and wanted <= sample.labels.items()
        )
    return total


def wait_metric(space, what, check):
    def passes():
        with suppress(requests.ConnectionError):
            return check(pending_defaults_metric(space))

    wait_for(f"the metric of pending defaults to be {what}", passes)


def test_an_upgrade_from_the_previous_release(cluster, previous_release, space, models):
    space.apply(tiny_manifest(cache={"dtype": "auto"}))
    revision = space.wait_serving()["status"]["revision"]
    assert images(model_pods(space)) == [PREVIOUS_TAGS["runtime"]] * 2
    assert images(space.pods("router")) == [PREVIOUS_TAGS["operator"]]
    answer, templates = space.complete_from_a_pull(), model_templates(space)

    check_the_upgrade_replaces_only_routers(cluster, space, models)
    status = space.wait_serving()["status"]
    assert (status["revision"], status["pendingDefaults"]) == (revision, ["runtimeImage"])
    wait_metric(space, "above 0", lambda value: value > 0)

    check_deleted_pods_come_back_with_their_images(space)
    assert space.complete_from_a_pull() == answer
    assert model_templates(space) == templates

    check_an_edit_to_one_role_rolls_both_and_no_router(space, models)
    status = space.wait_serving()["status"]
    assert status["revision"] != revision and "pendingDefaults" not in status
    wait_metric(space, "0", lambda value: value == 0)
    assert space.complete_from_a_pull() == answer

    check_the_documented_rollback_serves_again(cluster, space)
    assert space.complete_from_a_pull() == answer


def check_the_upgrade_replaces_only_routers(cluster, space, models):
    before = lives(space, *MODEL_ROLES)
    with Load(space, models, whole_answers=True) as load:
        helm_release(cluster, "upgrade", REPO, TAGS)
        assert images(cluster.find("pods", "pdserve-system")) == [TAGS["operator"]] * 2
        wait_for(
            "a new router to take the old one's place",
            lambda: images(space.children("pods", "router")) == [TAGS["operator"]],
        )
        space.wait_serving()
    assert load.answers.keys() == {"tiny"}
    assert lives(space, *MODEL_ROLES) == before
    check_crds_are_those_of(cluster, REPO)


def check_deleted_pods_come_back_with_their_images(space):
    before = lives(space, *MODEL_ROLES, "router")
    space.kubectl("delete", "pods", f"--selector=pdserve.dev/deployment={space.name}")
    wait_for("three new endpoints", lambda: len(space.ready_endpoints()) == 3)
    space.wait_serving()
    assert before.keys().isdisjoint(lives(space, *MODEL_ROLES, "router"))
    assert images(model_pods(space)) == [PREVIOUS_TAGS["runtime"]] * 2
    assert images(space.pods("router")) == [TAGS["operator"]]


def check_an_edit_to_one_role_rolls_both_and_no_router(space, models):
    """A new set gets the new runtime image, and pods of two images must not pair."""
    routers = lives(space, "router")
    with Load(space, models, whole_answers=True) as load:
        space.edit(decode={"maxSequences": 2})
        wait_for(
            "both roles to have the new image",
            lambda: images(model_pods(space)) == [TAGS["runtime"]] * 2,
        )
        space.wait_serving()
    assert load.answers.keys() == {"tiny"}
    assert lives(space, "router") == routers


def check_the_documented_rollback_serves_again(cluster, space):
    cluster.helm("rollback", "pdserve")
    cluster.wait_for_operators()
    space.edit(rollout={"restartedAt": "after the rollback"})
    previous = [PREVIOUS_TAGS["runtime"]] * 2 + [PREVIOUS_TAGS["operator"]]
    wait_for(
        "every pod to have its previous image",
        lambda: images(model_pods(space) + space.children("pods", "router")) == previous,
    )
    space.wait_serving()

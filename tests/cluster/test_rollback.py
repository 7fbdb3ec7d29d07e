"""`helm rollback` to this release, from a later one whose CRDs have more fields."""

import shutil

import pytest
import yaml

from pdserve_operator.api.crd import custom_resource_definitions
from pdserve_operator.objects import condition_of, uid_of
from tests.cluster.cluster import direct_session, wait_for
from tests.cluster.workspace import CHILD_KINDS, NO_PODS, tiny_manifest
from tests.unit.operator.builders import REPO

pytestmark = pytest.mark.exclusive

LATER = {"later": {"list": [1, {"a": "b"}]}}
SCALER = {
    "apiVersion": "pdserve.dev/v1alpha1",
    "kind": "PDScaler",
    "metadata": {"name": "decode"},
    "spec": {"deployment": "chat", "role": "decode", "replicas": 0},
}


def objects_in(schema):
    if "properties" in schema:
        for field in list(schema["properties"].values()):
            yield from objects_in(field)
        yield schema


def spec_schema(crd):
    return crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]


def with_field_everywhere(value, schema, field):
    if "properties" not in schema:
        return value
    inner = {k: with_field_everywhere(v, schema["properties"][k], field) for k, v in value.items()}
    return inner | field


@pytest.fixture
def later_chart(tmp_path):
    """A stand-in for a later release: every object in a spec has one more field."""
    chart = shutil.copytree(REPO / "charts/pdserve", tmp_path / "pdserve")
    crds = custom_resource_definitions()
    for crd in crds:
        crd["metadata"]["annotations"] = {"helm.sh/resource-policy": "keep"}
        for schema in objects_in(spec_schema(crd)):
            free = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
            schema["properties"]["later"] = free
    (chart / "templates/crd.yaml").write_text(yaml.safe_dump_all(crds))
    return chart


def children(space):
    return {
        uid_of(child): child["metadata"].get("generation")
        for plural in (*CHILD_KINDS, "pods")
        for child in space.children(plural)
    }


def accepts(space, resource, verb="apply"):
    arguments = (verb, "--dry-run=server", "--filename=-")
    return not space.kubectl(*arguments, stdin=resource, check=False).returncode


def test_a_rollback_loses_no_field_and_opens_nothing(cluster, space, later_chart):
    space.kubectl("create", "secret", "generic", "keys", "--from-literal=token=sesame")
    guarded = {"replicas": 1, "apiKeySecret": {"name": "keys"}}
    ours = tiny_manifest(**NO_PODS | {"router": guarded})
    space.apply(ours)
    space.apply(SCALER)
    router = space.wait_pod("router", check=lambda pod: pod["status"].get("podIP"))

    def status_with_no_key():
        try:
            url = f"http://{router['status']['podIP']}:8000/v1/models"
            return direct_session().get(url, timeout=10).status_code
        except OSError:
            return None

    assert wait_for("the router", status_with_no_key) == 401
    before = children(space)

    # In the later release, a new field guards the router in place of apiKeySecret.
    spec = space.get("pddeployments", "chat")["spec"]
    del spec["router"]["apiKeySecret"]
    schema = spec_schema(custom_resource_definitions()[0])
    later = ours | {"spec": with_field_everywhere(spec, schema, LATER)}
    later_scaler = SCALER | {"spec": SCALER["spec"] | LATER}
    cluster.helm("upgrade", "pdserve", later_chart, "--reuse-values")
    try:
        wait_for("the later fields", lambda: accepts(space, later) and accepts(space, later_scaler))
        space.apply(later)
        space.apply(later_scaler)
    finally:
        cluster.helm("rollback", "pdserve")
    another = later | {"metadata": {"name": "another"}}
    wait_for("new uses of them to be refused", lambda: not accepts(space, another))

    space.edit(drainTimeoutSeconds=7)  # each write stores what the schema of the moment has kept
    space.kubectl("scale", "pdscaler/decode", "--replicas=1")
    assert "spec.router.later: unknown field" in space.wait_failure("InvalidSpec")
    assert space.get("pddeployments", "chat")["spec"] == later["spec"] | {"drainTimeoutSeconds": 7}
    assert space.get("pdscalers", "decode")["spec"] == later_scaler["spec"] | {"replicas": 1}
    assert accepts(space, later)  # as Argo CD or Flux would apply it again
    assert (children(space), status_with_no_key()) == (before, 401)

    space.apply(ours)
    assert "PDScaler decode: spec.later" in space.wait_failure("InvalidSpec")
    assert condition_of(space.get("pdscalers", "decode"), "Active")["reason"] == "InvalidSpec"
    space.apply(SCALER)
    space.wait_status("the operator to go on", lambda status: status["reason"] != "InvalidSpec")

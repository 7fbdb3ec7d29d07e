"""Which edits replace which pods."""

import pytest

from pdserve_operator import render
from pdserve_operator.api import Defaults, RoleSpec, Spec
from pdserve_operator.api.names import DEFAULTS_ANNOTATION, POD_ROLES
from pdserve_operator.objects import name_of
from pdserve_operator.render.hashes import template_hash
from tests.unit.operator.builders import deployment

EVERY_ROLE = set(POD_ROLES)
MODEL_PODS = {"prefill", "decode"}
EDITS = [
    ({"model": {"name": "org/other"}}, EVERY_ROLE),
    ({"model": {"name": "org/model", "revision": "v2"}}, EVERY_ROLE),
    ({"model": {"name": "org/model", "servedName": "chat"}}, EVERY_ROLE),
    ({"model": {"name": "org/model", "maxLength": 128}}, EVERY_ROLE),
    ({"image": "registry.example/own:1"}, EVERY_ROLE),
    ({"cache": {"dtype": "bfloat16"}}, EVERY_ROLE),
    ({"cache": {"blockSize": 32}}, EVERY_ROLE),
    ({"prefill": {"gpus": 0}, "decode": {"gpus": 0}}, EVERY_ROLE),
    ({"speculative": {"method": "ngram"}}, EVERY_ROLE),
    ({"transfer": {"backend": "nixl"}}, EVERY_ROLE),
    ({"router": {"minHandoffChars": 0}}, {"router"}),
    ({"router": {"apiKeySecret": {"name": "keys"}}}, {"router"}),
    ({"rollout": {"restartedAt": "now"}}, EVERY_ROLE),
    ({"model": {"name": "org/model", "tokenSecret": {"name": "hub"}}}, MODEL_PODS),
    ({"cache": {"size": "1Gi"}}, MODEL_PODS),
    ({"startupTimeoutSeconds": 60}, MODEL_PODS),
    ({"prefill": {"resources": {"limits": {"memory": "1Gi"}}}}, {"prefill"}),
    ({"decode": {"maxSequences": 4}}, {"decode"}),
    ({"decode": {"args": ["--threads", "2"]}}, {"decode"}),
    ({"decode": {"podTemplate": {"metadata": {"labels": {"a": "b"}}}}}, {"decode"}),
    ({"router": {"resources": {"requests": {"cpu": 1}}}}, {"router"}),
    ({"router": {"podTemplate": {"spec": {"priorityClassName": "high"}}}}, {"router"}),
    ({"prefill": {"replicas": 0}, "decode": {"replicas": 5}, "router": {"replicas": 2}}, set()),
    ({"rollout": {"maxSurge": 0, "maxUnavailable": "50%"}}, set()),
    ({"router": {"service": {"type": "NodePort"}}}, set()),
    ({"engine": "builtin", "transfer": {"backend": "zmq"}, "cache": {"blockSize": 16}}, set()),
]


def sets_of(resource, defaults=None):
    return {role: render.replica_set(resource, role, defaults or Defaults()) for role in POD_ROLES}


@pytest.mark.parametrize(("edit", "rolled"), EDITS)
def test_an_edit_renames_exactly_the_sets_whose_pods_it_changes(edit, rolled):
    before, after = sets_of(deployment()), sets_of(deployment(**edit))
    assert {role for role in POD_ROLES if name_of(before[role]) != name_of(after[role])} == rolled
    for role in EVERY_ROLE - rolled:
        assert before[role]["spec"]["template"] == after[role]["spec"]["template"]
    new_revision = render.revision(deployment().spec) != render.revision(deployment(**edit).spec)
    assert new_revision == (rolled == EVERY_ROLE)


def test_the_drain_timeout_replaces_every_pod_within_its_revision():
    before, after = deployment().spec, deployment(drainTimeoutSeconds=5).spec
    assert render.revision(before) == render.revision(after)
    assert all(template_hash(before, role) != template_hash(after, role) for role in POD_ROLES)


def test_another_volume_is_another_revision():
    def on(claim):
        volume = {"persistentVolumeClaim": {"claimName": claim}}
        return render.revision(deployment(model={"name": "/models", "volume": volume}).spec)

    assert on("a") != on("b")


def test_hashes_are_pinned():
    """A change here replaces every user's pods when they upgrade the operator."""
    spec = deployment(
        cache={"dtype": "block_wise_fp8", "size": "1Gi"},
        decode={"resources": {"limits": {"cpu": 2}}, "args": ["--threads", "2"]},
    ).spec
    assert render.revision(spec) == "b554f54881"
    assert [template_hash(spec, role) for role in POD_ROLES] == [
        "31ae0042a4",
        "1630fd4552",
        "d5087ed372",
    ]


def test_a_field_added_later_changes_no_hash():
    class LaterResources(RoleSpec.model_fields["resources"].annotation):
        claims: tuple[str, ...] = ()

    class LaterRole(RoleSpec):
        resources: LaterResources = LaterResources()

    class LaterSpec(Spec):
        decode: LaterRole = LaterRole()
        later_field: int = 300

    today = deployment(decode={"resources": {"limits": {"cpu": 2}}}).spec
    later = LaterSpec.model_validate(today.model_dump())
    assert template_hash(later, "decode") == template_hash(today, "decode")


OLD_CHART = Defaults.model_validate({"runtimeGpuImage": "gpu:1", "runtimeImage": "cpu:1"})
NEW_CHART = Defaults.model_validate({"runtimeGpuImage": "gpu:2", "runtimeImage": "cpu:2"})


def live_sets():
    sets = list(sets_of(deployment(), OLD_CHART).values())
    for replica_set in sets:
        replica_set["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    return sets


def test_a_revision_keeps_its_defaults_through_an_edit_to_one_role():
    edited = deployment(decode={"maxSequences": 4})
    assert render.pinned_defaults(edited, live_sets(), NEW_CHART) == OLD_CHART


def test_a_new_revision_takes_the_charts_defaults():
    restarted = deployment(rollout={"restartedAt": "now"})
    assert render.pinned_defaults(restarted, live_sets(), NEW_CHART) == NEW_CHART


@pytest.mark.parametrize("damage", ["{", "{}"])
def test_a_damaged_record_is_read_from_a_sibling(damage):
    sets = live_sets()
    sets[0]["metadata"]["annotations"][DEFAULTS_ANNOTATION] = damage
    assert render.pinned_defaults(deployment(), sets, NEW_CHART) == OLD_CHART


def test_only_defaults_that_would_change_a_pod_are_pending():
    assert render.pending_defaults(deployment(), OLD_CHART, NEW_CHART) == ["runtimeGpuImage"]
    assert render.pending_defaults(deployment(image="own:1"), OLD_CHART, NEW_CHART) == []

"""What a CRD must be like for `helm rollback` to work, both to this release and from it."""

import pytest

from pdserve_operator.api.crd import custom_resource_definitions
from pdserve_operator.objects import name_of
from tests.unit.compatibility.test_stored import RELEASES, read

pytestmark = pytest.mark.parametrize("crd", custom_resource_definitions(), ids=name_of)


def fields(schema, path=("spec",)):
    yield path, schema
    for name, field in schema.get("items", schema).get("properties", {}).items():
        yield from fields(field, (*path, name))


def spec_fields(crd):
    return fields(crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"])


def paths_in(value, path=("spec",)):
    yield path
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from paths_in(inner, (*path, name))


def test_every_object_keeps_the_fields_of_later_releases(crd):
    objects = {path: schema for path, schema in spec_fields(crd) if "properties" in schema}
    assert objects and all(one["x-kubernetes-preserve-unknown-fields"] for one in objects.values())


def test_no_field_added_since_the_first_release_has_a_default(crd):
    """The API server would store it in every resource, and an older operator would refuse all."""
    first = {
        path
        for resource in read(RELEASES[0] / "resources.yaml")
        if resource["kind"] == crd["spec"]["names"]["kind"]
        for path in paths_in(resource["spec"])
    }
    defaulted = {path for path, schema in spec_fields(crd) if "default" in schema}
    assert {path for path in defaulted - first if path[:-1] in first} == set()

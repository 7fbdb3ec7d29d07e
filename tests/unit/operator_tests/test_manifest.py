import json

import pytest
import yaml
from typer.testing import CliRunner

from pdserve_cli.main import app
from pdserve_cli.manifest import ManifestError, load_deployment
from tests.unit.operator_tests.builders import REPO, manifest
from tests.unit.operator_tests.invalid_specs import INVALID_NAMES, INVALID_SPECS

QUICKSTART = REPO / "examples/quickstart.yaml"
TEXT = QUICKSTART.read_text()
PARSED = yaml.safe_load(TEXT)


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "chat.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_deployment(path)

    return load


SAME_MEANING = {
    "bom": TEXT.encode("utf-8-sig"),
    "utf16": TEXT.encode("utf-16"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "json": json.dumps(PARSED),
    "tabbed-json": json.dumps(PARSED, indent="\t"),
    "documents": f"---\nkind: Namespace\n---\n{TEXT}---\n",
    "list": yaml.safe_dump({"kind": "List", "items": [PARSED]}),
    "exported": TEXT.replace("name: chat", "name: chat\n  uid: u") + "status: {conditions: []}\n",
    "empty-section": TEXT + "  transfer:\n",
    "anchor": TEXT.replace("prefill:", "prefill: &role").partition("  decode:")[0]
    + "  decode: {<<: *role, replicas: 1}\n",
}


@pytest.mark.parametrize("content", SAME_MEANING.values(), ids=SAME_MEANING)
def test_a_manifest_means_the_same_however_it_is_saved(load, content):
    assert load(content).spec == load_deployment(QUICKSTART).spec


def test_an_unquoted_time_is_text(load):
    loaded = load(TEXT + "  rollout: {restartedAt: 2026-01-02T03:04:05Z}\n")
    assert loaded.spec.rollout.restarted_at == "2026-01-02T03:04:05Z"


@pytest.mark.parametrize(("spec", "field"), INVALID_SPECS)
def test_an_invalid_spec_names_the_file_and_the_field(load, spec, field):
    with pytest.raises(ManifestError, match=f"chat.yaml: {field}[.:]"):
        load(json.dumps(manifest(**spec)))


@pytest.mark.parametrize("name", INVALID_NAMES)
def test_the_name_must_fit_a_service(load, name):
    with pytest.raises(ManifestError, match=r"metadata\.name: must be a valid Service name"):
        load(json.dumps(manifest(name)))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "expected one PDDeployment, found no object"),
        (f"{TEXT}---\n{TEXT}", "found PDDeployment, PDDeployment"),
        ("kind: PDDeployment\nspec: {}\nspec: {}\n", "chat.yaml:3: 'spec' is given twice"),
        ("kind: PDDeployment\nspec:\n\tmodel: {}\n", "chat.yaml:3: found character"),
        (b"kind: caf\xe9\n", "not UTF-8 text"),
    ],
)
def test_an_unreadable_file_names_the_cause(load, content, complaint):
    with pytest.raises(ManifestError, match=complaint):
        load(content)


def test_render_prints_every_child():
    defaults = '{"runtimeImage": "registry.example/runtime:2"}'
    result = CliRunner().invoke(app, ["render", str(QUICKSTART), "--defaults", defaults])
    assert result.exit_code == 0, result.output
    kinds = [obj["kind"] for obj in yaml.safe_load_all(result.stdout)]
    assert kinds == ["ServiceAccount", "Role", "RoleBinding"] + [
        kind for kind in ("Service", "PodDisruptionBudget", "ReplicaSet") for _ in range(3)
    ]
    assert result.stdout.count("image: registry.example/runtime:2") == 2


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["render", "absent.yaml"], "absent.yaml: No such file or directory"),
        (["local", "absent.yaml"], "absent.yaml: No such file or directory"),
        (["render", str(QUICKSTART), "--defaults", '{"img": "x"}'], "--defaults: img: unknown"),
    ],
)
def test_the_command_fails_with_one_line(arguments, complaint):
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(complaint)
    assert result.stderr.count("\n") == 1

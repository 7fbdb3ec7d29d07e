"""What users' files and programs rely on. Lines may join golden/, but none may change or go."""

import ast
import json
import os
import re
from pathlib import Path

import pytest
import typer
import yaml

from pdserve_cli.main import app
from pdserve_cli.status.advice import ADVICE
from pdserve_cli.status.report import Report
from pdserve_operator.api.crd import custom_resource_definitions
from pdserve_runtime.builtin.options import Options
from tests.unit.operator.builders import REPO

GOLDEN = Path(__file__).with_name("golden")


def schema_lines(schema, path):
    nested = ("description", "properties", "title", "x-kubernetes-validations")
    own = {key: value for key, value in schema.items() if key not in nested}
    if "properties" in own.get("items", {}):
        yield from schema_lines(own.pop("items"), f"{path}[]")
    yield f"{path} {json.dumps(own, sort_keys=True)}"
    for rule in schema.get("x-kubernetes-validations", []):
        yield f"{path} rule {rule['rule']}"
    for name, field in schema.get("properties", {}).items():
        yield from schema_lines(field, f"{path}.{name}")


def resources():
    for crd in custom_resource_definitions():
        (version,) = crd["spec"]["versions"]
        path = f"{version['name']}/{crd['spec']['names']['kind']}"
        yield from schema_lines(version["schema"]["openAPIV3Schema"], path)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        for flag in command.params:
            default = "required" if flag.required else flag.default
            yield f"pdserve {name} {' '.join(flag.opts)} = {default}"
    for name, field in Options.model_fields.items():
        yield f"args --{name.replace('_', '-')} = {field.default}"
    for name, schema in Report.model_json_schema()["$defs"].items():
        yield from (f"pdserve status -o json {name}.{field}" for field in schema["properties"])


def chart_values(values=None, path=""):
    values = values or yaml.safe_load((REPO / "charts/pdserve/values.yaml").read_text())
    for name, value in values.items():
        if value and isinstance(value, dict):
            yield from chart_values(value, f"{path}{name}.")
        else:
            yield f"{path}{name} = {json.dumps(value)}"


@pytest.mark.parametrize("interface", [resources, commands, chart_values])
def test_the_interface_is_pinned(interface):
    file, now = GOLDEN / f"{interface.__name__}.txt", set(interface())
    pinned = set(file.read_text().splitlines())
    if "PDSERVE_PIN" in os.environ:
        pinned |= now
        file.write_text("".join(f"{line}\n" for line in sorted(pinned)))
    assert not pinned - now, "this would break what users have written"
    assert not now - pinned, "run this test with PDSERVE_PIN=1 to add what is new"


def test_every_reason_in_the_source_has_advice():
    reasons = set()
    for file in [*(REPO / "runtime").rglob("*.py"), *(REPO / "operator").rglob("*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and file.name != "scalers.py":
                call = re.match(
                    r"(FatalError|Finding|Blocked|Failure)\((?:reason=)?'(\w+)'", ast.unparse(node)
                )
                reasons |= {call[2]} if call else set()
    assert len(reasons) > 30
    assert reasons - ADVICE.keys() == {"Complete", "NoFailure", "Serving"}


@pytest.mark.parametrize(
    "page", [*REPO.glob("*.md"), *REPO.glob("docs/*.md")], ids=lambda p: p.name
)
def test_the_manuals_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]

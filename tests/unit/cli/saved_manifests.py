"""The quickstart, in the ways that people save it. kubectl reads them all."""

import json

import yaml

from tests.unit.operator.builders import REPO

QUICKSTART = REPO / "examples/quickstart.yaml"
TEXT = QUICKSTART.read_text()
PARSED = yaml.safe_load(TEXT)
NAMESPACE = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "other"}}

SAME_MEANING = {
    "bom": TEXT.encode("utf-8-sig"),
    "utf16": TEXT.encode("utf-16"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "json": json.dumps(PARSED),
    "bom-json": json.dumps(PARSED).encode("utf-8-sig"),
    "json-stream": json.dumps(NAMESPACE) + json.dumps(PARSED),
    "comments": "# first\n---\n# only this\n---\n" + TEXT.replace("gpus: 0", "gpus: 0 # none"),
    "whole-float": TEXT.replace("replicas: 1", "replicas: 1.0"),
    "exponent": TEXT.replace("2048", "2.048e3"),
    "hexadecimal": TEXT.replace("2048", "0x800"),
    "tabbed-json": json.dumps(PARSED, indent="\t"),
    "documents": f"---\n{yaml.safe_dump(NAMESPACE)}---\n{TEXT}---\n",
    "list": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [PARSED]}),
    "exported": TEXT.replace("name: chat", "name: chat\n  generation: 3")
    + "status: {conditions: []}\n",
    "empty-section": TEXT + "  transfer:\n",
    "anchor": TEXT.replace("prefill:", "prefill: &role").partition("  decode:")[0]
    + "  decode: {<<: *role, replicas: 1}\n",
}

# Plain scalars, on many of which PyYAML differs from kubectl.
SCALARS = "y n on No ~ 1:30 2026-01-02 = 010 0o17 08 1_000 1e3 1.5 .5 2. +1 0b11 2G 2Gi 1.2.3"
WITH_SCALARS = (
    TEXT + f"    podTemplate: {{spec: {{all: [{SCALARS.replace(' ', ', ')}], 1: a, y: b}}}}\n"
)

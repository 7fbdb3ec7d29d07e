"""Finds typos in the parts of a PDDeployment that are Kubernetes' own types.

The API server finds them only when the operator applies a child. The client's models may be older
than the server, so a field counts as a typo only if it is very near to a known one.
"""

import re
from collections.abc import Iterator
from typing import Any

from kubernetes import client

from pdserve_operator.api import PDDeployment, nearest
from pdserve_operator.api.names import POD_ROLES

_NEAR = 0.8


def typos(deployment: PDDeployment, metadata: object) -> Iterator[str]:
    spec = deployment.spec
    yield from _typos(metadata, "V1ObjectMeta", "metadata")
    yield from _typos(spec.model.volume, "V1Volume", "spec.model.volume")
    for role in POD_ROLES:
        pod = getattr(spec, role).pod_template.spec
        yield from _typos(pod, "V1PodSpec", f"spec.{role}.podTemplate.spec")


def _typos(value: object, kind: str, path: str) -> Iterator[str]:
    if isinstance(value, list) and (item := re.fullmatch(r"List\[(.*)\]", kind, re.IGNORECASE)):
        for index, each in enumerate(value):
            yield from _typos(each, item[1], f"{path}[{index}]")
    elif isinstance(value, dict) and kind.startswith("V1"):
        model: Any = getattr(client, kind)
        kinds = {model.attribute_map[name]: inner for name, inner in model.openapi_types.items()}
        for field, inner in value.items():
            if field in kinds:
                yield from _typos(inner, kinds[field], f"{path}.{field}")
            elif meant := nearest(field, kinds, _NEAR):
                yield f"{path}.{field}: unknown field; did you mean {meant}?"

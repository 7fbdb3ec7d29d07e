"""Reads a PDDeployment from a file, as `kubectl apply` would."""

import json
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from pdserve_operator.api import PDDeployment, describe_errors
from pdserve_operator.api.names import KIND


class ManifestError(Exception):
    """The message names the file, and the line or field."""


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# Kubernetes has no date type: an unquoted time is a string.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load_deployment(path: Path | str) -> PDDeployment:
    """The one PDDeployment in a YAML or JSON file, which may hold other objects too."""
    objects = list(_objects(Path(path)))
    found = [obj for obj in objects if obj.get("kind") == KIND]
    if len(found) != 1:
        kinds = ", ".join(str(obj.get("kind", "an object with no kind")) for obj in objects)
        raise ManifestError(f"{path}: expected one {KIND}, found {kinds or 'no object'}")
    try:
        return PDDeployment.model_validate(found[0])
    except ValidationError as error:
        lines = (f"{path}: {line}" for line in describe_errors(error))
        raise ManifestError("\n".join(lines)) from None


def _objects(path: Path) -> Iterator[dict[str, Any]]:
    for document in _documents(path):
        if isinstance(document, dict):
            is_list = document.get("kind") == "List" and isinstance(document.get("items"), list)
            items = document["items"] if is_list else [document]
            yield from (item for item in items if isinstance(item, dict))


def _documents(path: Path) -> list[object]:
    try:
        data = path.read_bytes()  # given bytes, both parsers honour a byte-order mark
        with suppress(ValueError):
            return [json.loads(data)]  # JSON may be indented with tabs, which YAML refuses
        return list(yaml.load_all(data, _Loader))
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ManifestError(f"{path}{line}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise ManifestError(f"{path}: not UTF-8 text at position {error.position}") from None

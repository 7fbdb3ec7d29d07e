"""Parses YAML and JSON files as kubectl does, which is not quite as PyYAML does."""

import json
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import ReaderError

_TAG = "tag:yaml.org,2002:"
_TRUE, _FALSE = (
    "y Y yes Yes YES on On ON true True TRUE",
    "n N no No NO off Off OFF false False FALSE",
)
# kubectl's plain scalars. PyYAML's own would read 2026-01-02 as a date, and 1:30 as 90.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "merge": r"<<",
    "bool": "|".join(f"{_TRUE} {_FALSE}".split()),
    "int": r"[-+]?(0b[01_]+|0o?[0-7_]+|0x[0-9a-fA-F_]+|0|[1-9][0-9_]*)",
    "float": r"[-+]?(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?",
}


class ManifestError(Exception):
    """The message names the file, and the line or field."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    problem = f"{key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        node.value = [(self._as_text(key), value) for key, value in node.value]
        return super().construct_mapping(node, deep)

    def _as_text(self, key: yaml.Node) -> yaml.Node:
        if key.tag.removeprefix(_TAG) not in ("bool", "int", "float"):
            return key
        return yaml.ScalarNode(_TAG + "str", json.dumps(self.construct_object(key)))


def _number(text: str) -> int | float:
    """kubectl sends a manifest as JSON, in which 2.0 becomes 2."""
    value = float(text.replace("_", ""))
    return int(value) if value.is_integer() else value


for _name, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor(_TAG + "bool", lambda _, node: node.value in _TRUE.split())
_Loader.add_constructor(_TAG + "float", lambda _, node: _number(node.value))


def read_documents(path: Path) -> list[object]:
    try:
        data = path.read_bytes()
        # kubectl also takes several JSON objects in a row, which is not YAML.
        with suppress(ValueError):
            return list(_json_stream(data.decode(json.detect_encoding(data))))
        return list(yaml.load_all(data, _Loader))
    except OSError as error:
        raise ManifestError(f"{path}: {error.strerror}") from None
    except ReaderError as error:
        raise ManifestError(f"{path}: not UTF-8 text at position {error.position}") from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ManifestError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ManifestError(f"{path}: {str(error).splitlines()[0]}") from None


def _json_stream(text: str) -> Iterator[object]:
    decoder = json.JSONDecoder(parse_float=_number)
    while text := text.lstrip():
        document, end = decoder.raw_decode(text)
        yield document
        text = text[end:]

"""Reads a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from pdserve_runtime.errors import FatalError


def invalid(path: Path, problem: object) -> FatalError:
    return FatalError("InvalidCheckpoint", f"{path}: {problem}")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise invalid(path, error.strerror) from error
    except ValueError as error:
        raise invalid(path, f"not JSON: {error}") from error
    if not isinstance(content, dict):
        raise invalid(path, "not a JSON object")
    return content

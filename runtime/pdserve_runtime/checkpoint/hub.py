"""Turns a model's name into a local folder."""

import os
from pathlib import Path

from pdserve_runtime.checkpoint.architecture import read_architecture
from pdserve_runtime.errors import FatalError

_SETTINGS = ["*.json", "*.jinja"]
_WEIGHTS = ["*.safetensors"]


def fetch_model(name: str, revision: str | None) -> Path:
    # An unsupported model is refused before its weights are downloaded.
    read_architecture(_fetch(name, revision, _SETTINGS))
    return fetch_weights(name, revision)


def fetch_weights(name: str, revision: str | None = None) -> Path:
    return _fetch(name, revision, _SETTINGS + _WEIGHTS)


def fetch_repository(name: str, revision: str | None) -> Path:
    """Every file, for an engine whose needs we do not know."""
    return _fetch(name, revision, None)


def _fetch(name: str, revision: str | None, patterns: list[str] | None) -> Path:
    if name.startswith("/"):
        if not Path(name).is_dir():
            raise FatalError("ModelNotFound", f"{name} is not a folder")
        return Path(name)

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub  # slow to import, and a local model needs none of it

    offline = huggingface_hub.is_offline_mode()
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=patterns and ["*/*", "consolidated*"],
                local_files_only=offline,
            )
        )
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        wanted = f"{name} at {revision}" if revision else name
        if offline:
            cache = os.environ.get("HF_HUB_CACHE", "the hub cache")
            raise FatalError(
                "ModelNotFound", f"{wanted} is not in {cache}, and downloads are off"
            ) from error
        detail = " ".join(str(error).split())
        raise FatalError(
            "ModelNotFound", f"cannot fetch {wanted} from the hub: {detail}"
        ) from error

"""Turns a model's name into a local folder."""

import io
import os
from pathlib import Path
from typing import Any

from pdserve_runtime.checkpoint.architecture import read_architecture
from pdserve_runtime.contract import is_hub_id
from pdserve_runtime.errors import FatalError
from pdserve_runtime.process.progress import OnProgress, watched

MODEL_FILES = ["*.json", "*.jinja", "*.safetensors"]


def fetch_config(name: str, revision: str | None) -> Path:
    return fetch_files(name, revision, None, ["config.json"])


def fetch_model(name: str, revision: str | None, report: OnProgress | None = None) -> Path:
    # An unsupported model is refused before its weights are downloaded.
    read_architecture(fetch_config(name, revision))
    return fetch_files(name, revision, report, MODEL_FILES)


def fetch_files(
    name: str, revision: str | None, report: OnProgress | None, patterns: list[str] | None = None
) -> Path:
    """Downloads the files that match `patterns`, or every file. A local folder is only checked."""
    if not is_hub_id(name):
        if not Path(name).is_dir():
            raise FatalError("ModelNotFound", f"{name} is not a folder")
        return Path(name)

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub  # slow to import, and a local model needs none of it

    offline = huggingface_hub.is_offline_mode()
    bars: list[Any] = []
    try:
        with watched(lambda: _progress(bars), report or (lambda _: None)):
            folder = huggingface_hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns=patterns and ["*/*", "consolidated*"],
                local_files_only=offline,
                tqdm_class=_hidden_bar(bars),
            )
        return Path(folder)
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        wanted = f"{name} at {revision}" if revision else name
        if offline:
            cache = os.environ.get("HF_HUB_CACHE", "the hub cache")
            message = f"{wanted} is not in {cache}, and downloads are off"
        else:
            message = f"cannot fetch {wanted} from the hub: {' '.join(str(error).split())}"
        raise FatalError("ModelNotFound", message) from error


def _hidden_bar(bars: list[Any]) -> Any:
    """Makes a progress bar that draws nothing, since the hub client reports only through bars."""
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            hidden = {"disable": False, "leave": False, "file": io.StringIO()}
            super().__init__(*arguments, **options | hidden)  # type: ignore[no-untyped-call]
            bars.append(self)

        def display(self, *_: object, **__: object) -> None:
            pass

    return Bar


def _progress(bars: list[Any]) -> str:
    """Describes the download without a total size, which the client learns only as it goes."""
    done = max((bar.n for bar in bars if bar.unit == "B"), default=0)
    files = [f", {bar.n} of {bar.total} files" for bar in bars if bar.unit != "B"]
    return f"{done / 1e6:.0f} MB{''.join(files)}"

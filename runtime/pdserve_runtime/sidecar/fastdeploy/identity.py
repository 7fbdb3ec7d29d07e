"""The identity of the checkpoint that one run of FastDeploy loads."""

import json
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pdserve_runtime.checkpoint.files import TOKEN_FILES, invalid, read_json
from pdserve_runtime.checkpoint.hashing import (
    SAVING_KEYS,
    Span,
    digest_json,
    digest_named,
    hash_spans,
)
from pdserve_runtime.contract import PodConfig
from pdserve_runtime.contract.fastdeploy import FastDeploySettings
from pdserve_runtime.errors import FatalError
from pdserve_runtime.sidecar.fastdeploy.overrides import overrides
from pdserve_runtime.sidecar.model_files import Stamp, Stamps, changed_between, stamp_files
from pdserve_runtime.sidecar.processes import Process

_WEIGHT_SUFFIXES = (".safetensors", ".pdparams")
_NAMED_FILES = (*TOKEN_FILES, "tokenizer.model")
_HEAD = "MTP weights"
_CACHE_TYPE = "kv_cache_quant_type"
_WEIGHT_TYPES = ("dense_quant_type", "moe_quant_type")
_THREADS = 4  # a network disk gives several readers more than one
_CLOCK_SECONDS = 0.02  # a process's start is known only to the tick
_STAGE = "reading the checkpoint"


class Checkpoint:
    """FastDeploy reads the files by itself, so they must stay the same until it has loaded them."""

    def __init__(
        self, config: PodConfig, settings: FastDeploySettings, server: Process, words: Sequence[str]
    ) -> None:
        self._config, self._settings = config, settings
        self._server, self._words = server, words
        self.stage = _STAGE
        self._identity: dict[str, str] = {}
        self._stamps: dict[Path, Stamps] = {}  # by folder or single file, from before the hash
        port = settings.ports.engine_queue
        self._record = Path(tempfile.gettempdir(), f"pdserve-fastdeploy-{port}-identity")

    def identity(self) -> dict[str, str]:
        """What two pods must share to pair, each item named as a user knows it."""
        with suppress(OSError, ValueError):  # the files may be new since the server loaded them
            server, confirmed = json.loads(self._record.read_text())
            if Process(*server) == self._server:
                self._identity = dict(confirmed)
                return self._identity
        folder, head = _visible(self._settings.model_folder), None
        if self._settings.draft_folder:
            advice = "name the MTP head in speculative.model, and "
            head = _visible(self._settings.draft_folder, advice)
        named: dict[str, Path] = {_HEAD: head} if head else {}
        texts = {}
        for flag, source in overrides(self._words).items():
            if isinstance(source, Path):
                named[flag] = source
            else:
                texts[flag] = digest_json(source)
        for one in (folder, *named.values()):
            self._take_stamps(one)
        for one in filter(None, (folder, head)):
            if not any(path.suffix in _WEIGHT_SUFFIXES for path in self._stamps[one]):
                raise invalid(one, f"no {' or '.join(_WEIGHT_SUFFIXES)} file")
        self._identity = self._read_settings(folder) | self._hash_files(folder, named) | texts
        return self._identity

    def confirm(self) -> None:
        """Once the server has loaded, checks that it can only have read the hashed bytes."""
        for folder, before in self._stamps.items():
            after = stamp_files(folder)
            _refuse_changes(
                [path for path in before | after if before.get(path) != after.get(path)]
            )
        self._record.write_text(json.dumps([self._server, self._identity]))

    def _take_stamps(self, folder: Path) -> None:
        self._stamps[folder] = stamp_files(folder)
        # The server may have read a file before its stamp was taken.
        since = self._server.start_time + _CLOCK_SECONDS
        _refuse_changes(changed_between(folder, since, time.time()))

    def _read_settings(self, folder: Path) -> dict[str, str]:
        model = read_json(folder / "config.json")
        quantization = _quantization_in_force(self._settings.quantization, model, folder)
        return {
            "engine": self._config.engine,
            "gpus": str(self._settings.ranks),
            "cache.dtype": str(_types(quantization).get(_CACHE_TYPE, "auto")),
            "quantization": digest_json(quantization),
            "config.json": digest_json({key: model[key] for key in model.keys() - SAVING_KEYS}),
        }

    def _hash_files(self, folder: Path, named: dict[str, Path]) -> dict[str, str]:
        """Each of `named` is one item. The files of the model's folder are sorted into several."""

        def report(share: str) -> None:
            self.stage = f"{_STAGE}: {share}"

        head = named.get(_HEAD)
        of_head = self._stamps[head] if head and folder in head.parents else {}
        fields: dict[str, dict[str, Stamp]] = {}
        for path, stamp in self._stamps[folder].items():
            name = str(path.relative_to(folder))
            if name != "config.json" and path not in of_head:
                fields.setdefault(_field_of(name), {})[name] = stamp
        for field, root in named.items():
            fields[field] = {
                str(path.relative_to(root)): stamp
                for path, stamp in self._stamps[root].items()
                # A tokenizer's folder may hold another model's weights, which are not loaded.
                if field == _HEAD or path.suffix not in _WEIGHT_SUFFIXES
            }

        stamps = [stamp for files in fields.values() for stamp in files.values()]
        spans = list(dict.fromkeys(Span(stamp.target, 0, stamp.size) for stamp in stamps))
        found = hash_spans(spans, report, threads=_THREADS, is_wanted=lambda: self._server.alive)
        hashes = {span.file: value for span, value in zip(spans, found, strict=True)}
        return {
            field: digest_named((name, hashes[stamp.target]) for name, stamp in files.items())
            for field, files in sorted(fields.items())
        }


def _field_of(name: str) -> str:
    if name.endswith(_WEIGHT_SUFFIXES):
        return "weights"
    return next((pattern for pattern in _NAMED_FILES if fnmatchcase(name, pattern)), "other files")


def _refuse_changes(paths: list[Path]) -> None:
    if paths:
        more = f" and {len(paths) - 1} more" if paths[1:] else ""
        raise FatalError("CacheMismatch", f"{paths[0]}{more} changed while FastDeploy started")


def _visible(folder: str, advice: str = "") -> Path:
    if not Path(folder).is_dir():
        advice += "mount the weights with model.volume, so that the supervisor sees them too"
        raise FatalError("ModelNotFound", f"{folder} is not a folder; {advice}")
    return Path(folder)


def _quantization_in_force(
    asked: dict[str, str], model: dict[str, Any], folder: Path
) -> dict[str, Any]:
    """FastDeploy silently ignores --quantization if the checkpoint has settings of its own."""
    own = model.get("quantization_config")
    if own is None:
        return asked
    if not isinstance(own, dict):
        raise invalid(folder / "config.json", "quantization_config is not a JSON object")
    theirs = _types(own)
    lost = {key: value for key, value in _types(asked).items() if theirs.get(key) != value}
    if lost:
        fields = {"cache.dtype" if key == _CACHE_TYPE else "model.quantization" for key in lost}
        raise FatalError(
            "QuantizationOverridden",
            f"FastDeploy would ignore {' and '.join(sorted(fields))}, because"
            f" {folder}/config.json has the quantization_config {json.dumps(own)[:300]}",
        )
    return own


def _types(quantization: dict[str, Any]) -> dict[str, Any]:
    """Puts the settings in the form of mix_quant, so that two spellings of them compare equal."""
    name = quantization.get("quantization")
    types = quantization if name == "mix_quant" else dict.fromkeys(_WEIGHT_TYPES, name)
    return {key: types[key] for key in (*_WEIGHT_TYPES, _CACHE_TYPE) if types.get(key)}

"""What FastDeploy reads as it starts, and the settings that decide its KV."""

import json
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from pdserve_runtime.checkpoint.files import invalid
from pdserve_runtime.checkpoint.hashing import digest_json
from pdserve_runtime.contract import PodConfig
from pdserve_runtime.contract.fastdeploy import FASTDEPLOY_MODULE, FastDeploySettings, names_flag
from pdserve_runtime.errors import FatalError
from pdserve_runtime.sidecar.checkpoint import Checkpoint, Sources, override_source, visible_folder
from pdserve_runtime.sidecar.processes import Process

_CACHE_TYPE = "kv_cache_quant_type"
_WEIGHT_TYPES = ("dense_quant_type", "moe_quant_type")


class FastDeployCheckpoint(Checkpoint):
    _WEIGHT_SUFFIXES = (".safetensors", ".pdparams")

    def __init__(
        self, config: PodConfig, settings: FastDeploySettings, server: Process, words: Sequence[str]
    ) -> None:
        """The words are the running process's, since a podTemplate or $(NAME) can supply a flag."""
        super().__init__(config, server)
        self._settings, self._words = settings, words

    def _sources(self) -> Sources:
        folder, weights = visible_folder(self._settings.model_folder), {}
        if head := self._settings.draft_folder:
            advice = "name the MTP head in speculative.model, and "
            weights["MTP weights"] = visible_folder(head, advice)
        given = {flag: _value(self._words, flag) for flag in ("--tokenizer", "--chat-template")}
        overrides = {flag: override_source(flag, value) for flag, value in given.items() if value}
        return Sources(folder, weights, overrides)

    def _settings_in_force(self, model: dict[str, Any]) -> dict[str, str]:
        folder = Path(self._settings.model_folder)
        quantization = _quantization_in_force(self._settings.quantization, model, folder)
        return {
            "gpus": str(self._settings.ranks),
            "cache.dtype": str(_types(quantization).get(_CACHE_TYPE, "auto")),
            "quantization": digest_json(quantization),
        }


def _value(words: Sequence[str], flag: str) -> str:
    """The last value counts, as it does for FastDeploy."""
    value = ""
    for word, following in pairwise([*words[words.index(FASTDEPLOY_MODULE) :], ""]):
        if names_flag(word, flag):
            value = word.partition("=")[2] if "=" in word else following
    return value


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

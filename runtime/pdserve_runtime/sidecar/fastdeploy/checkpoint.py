"""Reads the identity of the checkpoint that FastDeploy loads, without loading it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pdserve_runtime.checkpoint.files import invalid, read_json
from pdserve_runtime.checkpoint.sampling import digest, sample
from pdserve_runtime.contract import PodConfig
from pdserve_runtime.contract.fastdeploy import FastDeploySettings
from pdserve_runtime.errors import FatalError

_WEIGHT_SUFFIXES = (".safetensors", ".pdparams")
_CACHE_TYPE = "kv_cache_quant_type"
_WEIGHT_TYPES = ("dense_quant_type", "moe_quant_type")


def identity(config: PodConfig, settings: FastDeploySettings) -> dict[str, str]:
    """What two pods must share to pair, each item named as a user knows it."""
    folder = _visible(settings.model_folder)
    model = read_json(folder / "config.json")
    quantization = _quantization_in_force(settings.quantization, model, folder)
    fields = {
        "engine": config.engine,
        "gpus": str(settings.ranks),
        "cache.dtype": str(_types(quantization).get(_CACHE_TYPE, "auto")),
        "quantization": _digest_json(quantization),
        "config.json": _digest_json(model),
        "weights": digest(_samples(folder)),
    }
    if settings.mtp_folder:
        head = _visible(settings.mtp_folder, "name the MTP head in speculative.model, and ")
        fields["MTP weights"] = digest(_samples(head))
    return fields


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


def _samples(folder: Path) -> Iterator[bytes]:
    """Samples each file and not each tensor, since 10^5 reads from a network disk take too long."""
    files = sorted(path for path in folder.rglob("*") if path.suffix in _WEIGHT_SUFFIXES)
    if not files:
        raise invalid(folder, f"no {' or '.join(_WEIGHT_SUFFIXES)} file")
    for file in files:
        try:
            size = file.stat().st_size
            yield f"{file.relative_to(folder)} {size}".encode() + sample(file, 0, size)
        except OSError as error:
            raise invalid(file, error.strerror) from error


def _digest_json(value: object) -> str:
    return digest([json.dumps(value, sort_keys=True).encode()])

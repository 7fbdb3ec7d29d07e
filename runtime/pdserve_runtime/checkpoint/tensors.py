"""Where each tensor lies in a folder's safetensors files, from their headers alone."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import msgspec
import safetensors

from pdserve_runtime.checkpoint.files import (
    READ_BYTES,
    checked,
    find_files,
    invalid,
    is_present,
    opened,
    read_json,
)
from pdserve_runtime.errors import FatalError

WHOLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def equals(self, other: "StoredTensor") -> bool:
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        with opened(self.file) as ours, opened(other.file) as theirs:
            ours.seek(self.offset)
            theirs.seek(other.offset)
            sizes = (min(left, READ_BYTES) for left in range(self.nbytes, 0, -READ_BYTES))
            return all(ours.read(size) == theirs.read(size) for size in sizes)


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in _weight_files(folder):
        for name, tensor in _read_header(file).items():
            if name in tensors:
                raise invalid(file, f"{name} is also in {tensors[name].file.name}")
            tensors[name] = tensor
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    """Saving a model again can leave older files behind, so this chooses as transformers does."""
    if is_present(adapter := folder / "adapter_config.json"):
        raise FatalError(
            "UnsupportedModel",
            f"{adapter}: adapters are not applied; "
            "merge this one into the weights, and remove this file",
        )
    if is_present(folder / WHOLE_FILE):
        return [folder / WHOLE_FILE]
    if is_present(index := folder / INDEX_FILE):
        names = checked(index, read_json(index), _Index).weight_map.values()
        return [folder / name for name in sorted(set(names))]
    for name in ("pytorch_model.bin", "pytorch_model.bin.index.json"):
        if is_present(folder / name):
            raise invalid(folder / name, f"only safetensors are read; there is no {WHOLE_FILE}")
    if files := find_files(folder, "*.safetensors"):
        return files
    raise invalid(folder, "no .safetensors file; other weight formats are not read")


def _read_header(file: Path) -> dict[str, StoredTensor]:
    try:
        with opened(file) as stream:
            # The library checks the header against the file's length, but hides the offsets.
            with safetensors.safe_open(file, framework="numpy"):
                pass
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
    except safetensors.SafetensorError as error:
        raise invalid(file, f"truncated or damaged ({error})") from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensors[name] = StoredTensor(file, entry["dtype"], shape, 8 + length + start, end - start)
    return tensors

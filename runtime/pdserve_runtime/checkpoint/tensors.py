"""Where each tensor lies in a folder's safetensors files, from their headers alone."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import safetensors

from pdserve_runtime.checkpoint.files import invalid, read_json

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


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    index = read_json(folder / INDEX_FILE, optional=True)
    names = set(index.get("weight_map", {}).values())
    files = sorted([folder / name for name in names] or folder.glob("*.safetensors"))
    if not files:
        raise invalid(folder, "no .safetensors file; other weight formats are not read")
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for name, tensor in _read_header(file).items():
            if name in tensors:
                raise invalid(file, f"{name} is also in {tensors[name].file.name}")
            tensors[name] = tensor
    return tensors


def _read_header(file: Path) -> dict[str, StoredTensor]:
    try:
        with file.open("rb") as stream:
            # The library checks the header against the file's length, but hides the offsets.
            with safetensors.safe_open(file, framework="numpy"):
                pass
            length = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(length))
    except OSError as error:
        raise invalid(file, error.strerror or error) from error
    except safetensors.SafetensorError as error:
        raise invalid(file, f"truncated or damaged ({error})") from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensors[name] = StoredTensor(file, entry["dtype"], shape, 8 + length + start, end - start)
    return tensors

"""The list of every tensor in the cache. All other code takes its layer count from here."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Literal

import msgspec

from pdserve_runtime.checkpoint.model import Model
from pdserve_runtime.contract import CacheSettings, Device, TensorCounts

Dtype = Literal["float32", "bfloat16", "float8_e4m3fn"]
Kind = Literal["main", "mtp", "scale"]

ITEM_BYTES: dict[Dtype, int] = {"float32": 4, "bfloat16": 2, "float8_e4m3fn": 1}
COMPUTE_DTYPE: dict[Device, Dtype] = {"cpu": "float32", "gpu": "bfloat16"}
ALIGNMENT = 256  # what CUDA kernels expect of a tensor's first byte
CANARY_BLOCKS = 1


class CacheTensor(msgspec.Struct, frozen=True, dict=True):
    layer: int  # MTP layers are numbered on from the main ones
    part: Literal["key", "value"]
    kind: Kind
    dtype: Dtype
    shape: tuple[int, ...]  # blocks come first
    offset: int

    @property
    def name(self) -> str:
        return f"{self.part}{'_scale' if self.kind == 'scale' else ''}.{self.layer}"

    @cached_property
    def piece_bytes(self) -> int:
        """The bytes of one block in this tensor."""
        return math.prod(self.shape[1:]) * ITEM_BYTES[self.dtype]

    @property
    def end(self) -> int:
        return self.offset + self.shape[0] * self.piece_bytes


class Layout(msgspec.Struct, frozen=True):
    blocks: int
    block_size: int
    tensors: tuple[CacheTensor, ...]

    @property
    def nbytes(self) -> int:
        return self.tensors[-1].end

    @property
    def usable_blocks(self) -> int:
        """The blocks that an engine may hand out. The block after them is the canary's."""
        return self.blocks - CANARY_BLOCKS

    @property
    def block_bytes(self) -> int:
        return sum(tensor.piece_bytes for tensor in self.tensors)

    def counts(self) -> TensorCounts:
        kinds = [tensor.kind for tensor in self.tensors]
        return TensorCounts(
            main=kinds.count("main"), mtp=kinds.count("mtp"), scale=kinds.count("scale")
        )


def blocks_for(positions: int, block_size: int) -> int:
    return -(-positions // block_size)


def plan_layout(model: Model, settings: CacheSettings, device: Device, blocks: int) -> Layout:
    tensors = []
    offset = 0
    for unplaced in _tensors(model, settings, device, blocks):
        tensor = msgspec.structs.replace(unplaced, offset=offset)
        tensors.append(tensor)
        offset = blocks_for(tensor.end, ALIGNMENT) * ALIGNMENT
    return Layout(blocks, settings.block_size, tuple(tensors))


def _tensors(
    model: Model, settings: CacheSettings, device: Device, blocks: int
) -> Iterator[CacheTensor]:
    stored_as: dict[str, Dtype] = {
        "auto": COMPUTE_DTYPE[device],
        "bfloat16": "bfloat16",
        "block_wise_fp8": "float8_e4m3fn",
    }
    dtype = stored_as[settings.dtype]
    main_layers = model.architecture.num_hidden_layers
    rows = (blocks, model.architecture.num_key_value_heads, settings.block_size)
    for layer in range(main_layers + model.mtp_layers):
        kind: Kind = "main" if layer < main_layers else "mtp"
        for part in ("key", "value"):
            yield CacheTensor(layer, part, kind, dtype, (*rows, model.architecture.head_dim), 0)
            if dtype == "float8_e4m3fn":
                yield CacheTensor(layer, part, "scale", "float32", rows, 0)

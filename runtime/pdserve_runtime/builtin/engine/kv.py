"""Paddle's view of the attached cache. Every write lands in the owner's memory."""

from dataclasses import dataclass

import paddle
from paddle import Tensor, _C_ops

from pdserve_runtime.builtin.engine.tensors import cast
from pdserve_runtime.cache.arena import Arena
from pdserve_runtime.cache.layout import CacheTensor, Layout
from pdserve_runtime.errors import FatalError

FP8_MAX = 448.0
_SMALLEST_SCALE = 1e-12  # so that a row of zeros does not divide by zero


class CacheRows:
    """One layer's keys or values, as one row for each block, head and position."""

    def __init__(self, arena: Arena, values: CacheTensor, scales: CacheTensor | None) -> None:
        self._dtype = values.dtype
        # Rows move as 32-bit words, since scatter and gather lack kernels for narrower types.
        self._words = _rows(arena, values)
        self._scales = _rows(arena, scales) if scales else None

    def write(self, rows: Tensor, vectors: Tensor) -> None:
        if self._scales is not None:
            vectors = cast(vectors, paddle.float32)
            scales = (vectors.abs().max(-1, keepdim=True) / FP8_MAX).clip(min=_SMALLEST_SCALE)
            _C_ops.scatter_(self._scales, rows, scales, True)
            # Paddle's cast gives NaN just past the largest FP8 value, so clip first.
            vectors = (vectors / scales).clip(-FP8_MAX, FP8_MAX)
        if self._dtype != "float32":
            vectors = vectors.cast(self._dtype).view("float32")
        _C_ops.scatter_(self._words, rows, vectors, True)

    def read(self, rows: Tensor, dtype: paddle.dtype) -> Tensor:
        vectors = _C_ops.gather(self._words, rows, 0)
        if self._dtype != "float32":
            vectors = vectors.view(self._dtype)
        if self._scales is not None:
            vectors = vectors.cast("float32") * _C_ops.gather(self._scales, rows, 0)
        return cast(vectors, dtype)


@dataclass(frozen=True)
class LayerCache:
    keys: CacheRows
    values: CacheRows


def view_layers(arena: Arena, layout: Layout) -> list[LayerCache]:
    """Returns the caches of the main layers, followed by those of the MTP layers."""
    scales = {(t.layer, t.part): t for t in layout.tensors if t.kind == "scale"}
    parts = {
        (t.layer, t.part): CacheRows(arena, t, scales.get((t.layer, t.part)))
        for t in layout.tensors
        if t.kind != "scale"
    }
    layers = sorted({layer for layer, _ in parts})
    return [LayerCache(parts[layer, "key"], parts[layer, "value"]) for layer in layers]


def _rows(arena: Arena, tensor: CacheTensor) -> Tensor:
    shared = paddle.from_dlpack(arena.view(tensor))
    blocks, heads, positions = tensor.shape[:3]
    rows = shared.view("float32").reshape([blocks * heads * positions, -1])
    if rows.data_ptr() != shared.data_ptr():
        raise FatalError("CacheMismatch", f"Paddle copied {tensor.name} instead of sharing it")
    return rows

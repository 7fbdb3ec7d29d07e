"""Paged attention as gather and matmul, which Paddle has on every device."""

import math

import numpy as np
import paddle
from paddle import Tensor, _C_ops

from pdserve_runtime.builtin.engine.kv import LayerCache
from pdserve_runtime.builtin.engine.plan import Group, Tile, plan_attention
from pdserve_runtime.builtin.engine.rope import Rotation
from pdserve_runtime.builtin.engine.sequence import Chunk
from pdserve_runtime.builtin.engine.tensors import cast, to_device
from pdserve_runtime.checkpoint.architecture import Architecture


class Attention:
    """The attention of one step. Its indices are built once, and every layer uses them."""

    def __init__(
        self, chunks: list[Chunk], model: Architecture, block_size: int, dtype: paddle.dtype
    ) -> None:
        plan = plan_attention(chunks, model, block_size)
        self._dtype = dtype
        self._head_dim = model.head_dim
        self._width = model.num_attention_heads * model.head_dim
        self._rotation = Rotation(plan.positions, model, dtype)
        self._written = to_device(plan.written.ravel())
        self._groups = [_GroupOnDevice(group, model) for group in plan.groups]
        order = np.concatenate([t.queries.ravel() for group in plan.groups for t in group.tiles])
        in_order = bool((np.diff(order) == 1).all())
        self._restore = None if in_order else to_device(np.argsort(order))

    def __call__(self, cache: LayerCache, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Queries, keys and values each have one row for each token and head."""
        queries, keys = self._rotation(queries, keys)
        # Even new keys are read back from the cache, so a step sees what a peer would pull.
        cache.keys.write(self._written, keys)
        cache.values.write(self._written, values)
        parts = []
        for group in self._groups:
            keys = _C_ops.reshape_(cache.keys.read(group.rows, self._dtype), group.shape)
            values = _C_ops.reshape_(cache.values.read(group.rows, self._dtype), group.shape)
            for tile in group.tiles:
                picked = (
                    queries
                    if self._restore is None and tile.whole(queries)
                    else _C_ops.gather(queries, tile.rows, 0)
                )
                scores = _C_ops.matmul(_C_ops.reshape_(picked, tile.shape), keys, False, True)
                weights = cast(tile.softmax(cast(scores, paddle.float32)), self._dtype)
                mixed = _C_ops.matmul(weights, values, False, False)
                parts.append(_C_ops.reshape_(mixed, [-1, self._head_dim]))
        rows = parts[0] if len(parts) == 1 else paddle.concat(parts)
        if self._restore is not None:
            rows = _C_ops.gather(rows, self._restore, 0)
        return _C_ops.reshape_(rows, [-1, self._width])


class _GroupOnDevice:
    def __init__(self, group: Group, model: Architecture) -> None:
        runs, kv_heads, keys = group.keys.shape
        self.rows = to_device(group.keys.ravel())
        self.shape = [runs * kv_heads, keys, model.head_dim]
        self.tiles = [_TileOnDevice(tile, model) for tile in group.tiles]


class _TileOnDevice:
    def __init__(self, tile: Tile, model: Architecture) -> None:
        runs, _, keys = tile.hidden.shape
        self.rows = to_device(tile.queries.ravel())
        self._count = tile.queries.size
        # Heads that share keys are stacked, so that one matmul serves them all.
        self.shape = [runs * model.num_key_value_heads, -1, model.head_dim]
        self._stacked = [self.shape[0], -1, keys]
        self._mask = None
        if tile.hidden.any():
            # Paddle's broadcasting is slow on CPU, so the mask is repeated for several runs.
            mask = np.where(tile.hidden, np.float32(-math.inf), np.float32(0))
            per_head = mask if runs == 1 else mask.repeat(model.num_attention_heads, axis=0)
            self._mask = to_device(per_head.ravel())

    def whole(self, queries: Tensor) -> bool:
        return bool(queries.shape[0] == self._count)

    def softmax(self, scores: Tensor) -> Tensor:
        if self._mask is not None:
            masked = _C_ops.add_(_C_ops.reshape_(scores, [-1, *self._mask.shape]), self._mask)
            scores = _C_ops.reshape_(masked, self._stacked)
        return _C_ops.softmax_(scores, -1)

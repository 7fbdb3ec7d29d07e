"""Rotary position embedding."""

import functools
import math

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, _C_ops

from pdserve_runtime.builtin.engine.tensors import to_device
from pdserve_runtime.checkpoint.architecture import Architecture


@functools.cache
def frequencies(model: Architecture) -> NDArray[np.float32]:
    rope = model.rope
    exponents = np.arange(0, model.head_dim, 2, dtype=np.float32) / np.float32(model.head_dim)
    plain = 1 / np.float32(rope.rope_theta) ** exponents
    if rope.rope_type == "default":
        return plain.astype(np.float32)
    # Llama 3 slows the long waves, keeps the short ones, and blends those between.
    turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    kept = kept.clip(0, 1)
    return np.asarray(plain * (kept + (1 - kept) / rope.factor), np.float32)


@functools.cache
def _quarter_turn(model: Architecture, dtype: paddle.dtype) -> Tensor:
    """The matrix that takes each pair (a, b) to (-b, a) in one call, where slicing needs four."""
    firsts, seconds = _pairs(model)
    matrix = np.zeros((model.head_dim, model.head_dim), np.float32)
    matrix[seconds, firsts], matrix[firsts, seconds] = -1, 1
    return to_device(matrix).cast(dtype)


def _pairs(model: Architecture) -> NDArray[np.int64]:
    lanes = np.arange(model.head_dim)
    return lanes.reshape(-1, 2).T if model.interleaved_rope else lanes.reshape(2, -1)


class Rotation:
    """Rotates the queries and keys of one step. Queries also get attention's 1/sqrt(d)."""

    def __init__(
        self, positions: NDArray[np.int64], model: Architecture, dtype: paddle.dtype
    ) -> None:
        angles = np.empty((len(positions), model.head_dim), np.float32)
        for lanes in _pairs(model):
            angles[:, lanes] = positions[:, None].astype(np.float32) * frequencies(model)

        def tables(heads: int, scale: float) -> list[Tensor]:
            # The tables are repeated for each head, because Paddle's broadcasting is slow on CPU.
            waves = (np.repeat(wave(angles) * scale, heads, axis=0) for wave in (np.cos, np.sin))
            return [to_device(wave).cast(dtype) for wave in waves]

        self._turn = _quarter_turn(model, dtype)
        self._for_queries = tables(model.num_attention_heads, model.head_dim**-0.5)
        self._for_keys = tables(model.num_key_value_heads, 1)

    def __call__(self, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        return self._rotate(queries, *self._for_queries), self._rotate(keys, *self._for_keys)

    def _rotate(self, rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        turned = _C_ops.matmul(rows, self._turn, False, False)
        return _C_ops.add(_C_ops.multiply(rows, cos), _C_ops.multiply(turned, sin))

"""The parts of a Llama-family decoder.

They call `_C_ops`, because at one token a step the public wrappers cost as much as the kernels.
"""

import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, _C_ops

from pdserve_runtime.builtin.engine.linear import Linear
from pdserve_runtime.builtin.engine.tensors import cast, to_device
from pdserve_runtime.checkpoint.files import READ_BYTES, invalid, opened
from pdserve_runtime.checkpoint.hashing import new_hash
from pdserve_runtime.checkpoint.model import WEIGHT_DTYPES, Model
from pdserve_runtime.checkpoint.tensors import StoredTensor
from pdserve_runtime.process.progress import REPORT_SECONDS, OnProgress

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Weights = Mapping[str, Tensor]

# Each type's width in bytes, and the bits of its infinity. Every NaN lies above those.
_INFINITY = {"F32": (4, 0x7F80_0000), "F16": (2, 0x7C00), "BF16": (2, 0x7F80)}


class StoredWeights(Mapping[str, Tensor]):
    """Reads one tensor at a time, so that loading needs little more than the weights."""

    def __init__(self, model: Model, dtype: paddle.dtype, report: OnProgress | None = None) -> None:
        self._stored, self._dtype = model.weights, dtype
        self._report, self._report_due = report, 0.0
        self._unread = {name: stored.nbytes for name, stored in model.weights.items()}
        self._total = sum(self._unread.values())
        self.hashes: dict[str, bytes] = {}  # of what was read, whatever the files hold later

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Tensor:
        stored = self._stored[name]
        data, self.hashes[name] = _read_finite(name, stored)
        if self._unread.pop(name, 0) and self._report and time.monotonic() >= self._report_due:
            self._report_due = time.monotonic() + REPORT_SECONDS
            self._report(f"{1 - sum(self._unread.values()) / self._total:.0%}")
        values = to_device(data).view(WEIGHT_DTYPES[stored.dtype])
        return cast(values.reshape(stored.shape), self._dtype)


def _read_finite(name: str, stored: StoredTensor) -> tuple[NDArray[np.uint8], bytes]:
    """Checks every value, since a warm-up touches only a few rows of the embedding."""
    width, infinity = _INFINITY[stored.dtype]
    sign = 1 << (8 * width - 1)
    data, state = np.empty(stored.nbytes, np.uint8), new_hash()
    with opened(stored.file) as file:
        file.seek(stored.offset)
        for start in range(0, stored.nbytes, READ_BYTES):
            part = data[start : start + READ_BYTES]
            if file.readinto(part.data) < len(part):
                raise invalid(stored.file, f"it ends inside {name}")
            state.update(part.data)
            # The largest signed integer is the largest positive value, and the largest unsigned
            # one is the most negative. numpy finds those far faster than it tests 16-bit floats.
            highest, lowest = (int(part.view(f"{kind}{width}").max()) for kind in "iu")
            if highest >= infinity or lowest >= sign | infinity:
                raise invalid(stored.file, f"{name} holds NaN or infinity")
    return data, state.digest()


def load_linear(weights: Weights, name: str) -> Linear:
    return Linear(weights[f"{name}.weight"], weights.get(f"{name}.bias"))


class RmsNorm:
    def __init__(self, weights: Weights, name: str, epsilon: float) -> None:
        weight = cast(weights[f"{name}.weight"], paddle.float32)
        # Paddle has no RMS norm on CPU, but its L2 norm differs only by these constants.
        self._weight = weight * weight.shape[0] ** 0.5
        self._epsilon = epsilon * weight.shape[0]

    def __call__(self, rows: Tensor) -> Tensor:
        unit, _ = _C_ops.norm(cast(rows, paddle.float32), -1, self._epsilon, False)
        return cast(_C_ops.multiply(unit, self._weight), rows.dtype)


class DecoderLayer:
    def __init__(self, weights: Weights, prefix: str, head_dim: int, epsilon: float) -> None:
        def norm(name: str) -> RmsNorm:
            return RmsNorm(weights, f"{prefix}.{name}", epsilon)

        self._head_dim = head_dim
        self._attention_norm = norm("input_layernorm")
        self._mlp_norm = norm("post_attention_layernorm")
        self._head_norms = None
        if f"{prefix}.self_attn.q_norm.weight" in weights:
            self._head_norms = norm("self_attn.q_norm"), norm("self_attn.k_norm")
        *self._qkv, self._output = (
            load_linear(weights, f"{prefix}.self_attn.{name}_proj") for name in "qkvo"
        )
        self._gate, self._up, self._down = (
            load_linear(weights, f"{prefix}.mlp.{name}_proj") for name in ("gate", "up", "down")
        )

    def __call__(self, hidden: Tensor, attend: Attend) -> Tensor:
        normed = self._attention_norm(hidden)
        queries, keys, values = [p.to_rows(p.multiply(normed), self._head_dim) for p in self._qkv]
        if self._head_norms:
            queries, keys = self._head_norms[0](queries), self._head_norms[1](keys)
        hidden = _C_ops.add(hidden, self._output(attend(queries, keys, values)))

        normed = self._mlp_norm(hidden)
        inner = _C_ops.multiply(_C_ops.silu(self._gate.multiply(normed)), self._up.multiply(normed))
        return _C_ops.add(hidden, self._down(self._up.to_rows(inner, self._up.outputs)))

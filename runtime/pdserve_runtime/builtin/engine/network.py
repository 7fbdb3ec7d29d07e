"""The main model and its MTP head."""

from functools import partial

import numpy as np
import paddle
from paddle import Tensor, _C_ops

from pdserve_runtime.builtin.engine.attention import Attention
from pdserve_runtime.builtin.engine.kv import LayerCache, view_layers
from pdserve_runtime.builtin.engine.layers import (
    Attend,
    DecoderLayer,
    RmsNorm,
    StoredWeights,
    Weights,
    load_linear,
)
from pdserve_runtime.builtin.engine.sampling import Logits
from pdserve_runtime.builtin.engine.sequence import Chunk
from pdserve_runtime.builtin.engine.tensors import cast, to_device
from pdserve_runtime.cache.arena import Arena
from pdserve_runtime.cache.layout import Layout
from pdserve_runtime.checkpoint.architecture import Architecture
from pdserve_runtime.checkpoint.model import Model
from pdserve_runtime.checkpoint.shapes import MTP_PREFIX
from pdserve_runtime.process.progress import OnProgress


class MtpHead:
    """Turns the hidden state at position i and token i + 1 into a state that predicts i + 2."""

    def __init__(self, weights: Weights, model: Architecture) -> None:
        self._token_norm, self._hidden_norm, self._final_norm = (
            RmsNorm(weights, f"{MTP_PREFIX}.{name}_layernorm", model.rms_norm_eps)
            for name in ("token", "hidden", "final")
        )
        self._join = load_linear(weights, f"{MTP_PREFIX}.input_proj")
        self._layer = DecoderLayer(weights, MTP_PREFIX, model.head_dim, model.rms_norm_eps)

    def __call__(self, hidden: Tensor, embedded: Tensor, attend: Attend) -> Tensor:
        both = paddle.concat([self._hidden_norm(hidden), self._token_norm(embedded)], axis=-1)
        return self._final_norm(self._layer(self._join(both), attend))


class Network:
    def __init__(self, model: Model, dtype: paddle.dtype, report: OnProgress | None = None) -> None:
        self._model = shape = model.architecture
        self._dtype = dtype
        weights = StoredWeights(model, dtype, report)
        self.weight_hashes = weights.hashes
        # The largest tensors go first, while there is most room for their temporary copies.
        self._embedding = load_linear(weights, "model.embed_tokens")
        self.head = (
            self._embedding if shape.tie_word_embeddings else load_linear(weights, "lm_head")
        )
        self.final_norm = RmsNorm(weights, "model.norm", shape.rms_norm_eps)
        self._layers = [
            DecoderLayer(weights, f"model.layers.{index}", shape.head_dim, shape.rms_norm_eps)
            for index in range(shape.num_hidden_layers)
        ]
        self._mtp = MtpHead(weights, shape) if model.mtp_layers else None
        self._caches: list[LayerCache] = []
        self._block_size = 0

    def use_cache(self, arena: Arena, layout: Layout) -> None:
        self._caches = view_layers(arena, layout)
        self._block_size = layout.block_size

    def embed(self, tokens: list[int]) -> Tensor:
        return self._embedding.look_up(tokens)

    def forward(self, chunks: list[Chunk]) -> Tensor:
        """Returns the last layer's output before the final norm, as the MTP head needs it."""
        attention = Attention(chunks, self._model, self._block_size, self._dtype)
        hidden = self.embed([token for chunk in chunks for token in chunk.tokens])
        for layer, cache in zip(self._layers, self._caches, strict=False):
            hidden = layer(hidden, partial(attention, cache))
        return hidden

    def forward_mtp(self, chunks: list[Chunk], hidden: Tensor) -> Tensor:
        """Runs the MTP head. Each token of `chunks` is one position after its row of `hidden`."""
        assert self._mtp is not None
        attention = Attention(chunks, self._model, self._block_size, self._dtype)
        embedded = self.embed([token for chunk in chunks for token in chunk.tokens])
        return self._mtp(hidden, embedded, partial(attention, self._caches[len(self._layers)]))

    def logits(self, normed: Tensor) -> Logits:
        return np.asarray(cast(self.head(normed), paddle.float32).numpy())


def pick_rows(hidden: Tensor, rows: list[int]) -> Tensor:
    return _C_ops.gather(hidden, to_device(np.array(rows)), 0)

"""Sizes the cache from the checkpoint's headers alone, so the owner never waits for the engine."""

from dataclasses import dataclass

from pydantic import ByteSize

from pdserve_runtime.cache.layout import (
    CANARY_BLOCKS,
    COMPUTE_DTYPE,
    ITEM_BYTES,
    Layout,
    blocks_for,
    plan_layout,
)
from pdserve_runtime.checkpoint.model import Model
from pdserve_runtime.contract import Device, PodConfig
from pdserve_runtime.errors import FatalError

MIB = 1 << 20
UNLIMITED_DEFAULT_BYTES = 512 * MIB
# The engine splits attention so that one part's scores, and its keys, stay within this many values.
ATTENTION_VALUES = 1 << 22
# This covers three Python processes, Paddle and a tokenizer; on GPU, two contexts and workspaces.
_FIXED_RESERVE: dict[Device, int] = {"cpu": 640 * MIB, "gpu": 3072 * MIB}


@dataclass(frozen=True)
class Memory:
    total: int
    source: str  # names this memory in error messages
    exclusive: bool  # whether the pod may fill it; a machine's memory is shared


def weight_bytes(model: Model, device: Device) -> int:
    return sum(t.elements for t in model.weights.values()) * ITEM_BYTES[COMPUTE_DTYPE[device]]


def reserve_bytes(model: Model, config: PodConfig, prefill_chunk: int) -> int:
    """An upper estimate of what the pod needs beside weights and cache."""
    shape = model.architecture
    drafts = config.speculative.tokens if config.speculative else 0
    decode_rows = config.max_sequences * (1 + drafts)
    layer = (prefill_chunk + decode_rows) * (4 * shape.intermediate_size + 12 * shape.hidden_size)
    longest_keys = model.max_length * shape.num_key_value_heads * shape.head_dim
    masks = 2 * (prefill_chunk + decode_rows) * model.max_length
    per_key = 4 * shape.num_key_value_heads + (1 + drafts) * shape.num_attention_heads
    batch_tables = config.max_sequences * model.max_length * per_key  # row numbers and masks
    attention = 8 * max(ATTENTION_VALUES, longest_keys) + masks + batch_tables
    logits = 3 * decode_rows * shape.vocab_size
    loading = 2 * max(tensor.elements for tensor in model.weights.values())
    return _FIXED_RESERVE[config.device] + 4 * max(layer + attention + logits, loading)


def size_cache(model: Model, config: PodConfig, prefill_chunk: int, memory: Memory) -> Layout:
    def layout(blocks: int) -> Layout:
        return plan_layout(model, config.cache, config.device, blocks)

    weights = weight_bytes(model, config.device)
    reserve = reserve_bytes(model, config, prefill_chunk)
    room = memory.total - weights - reserve
    budget = (
        f"{memory.source} of {_readable(memory.total)} leaves {_readable(max(room, 0))} after "
        f"{_readable(weights)} of weights and a reserve of {_readable(reserve)}"
    )
    smallest = layout(blocks_for(model.max_length, config.cache.block_size) + CANARY_BLOCKS).nbytes
    need = f"one sequence of {model.max_length} tokens needs {_readable(smallest)}"

    size = config.cache.size_bytes
    if size is None:
        if room < smallest:
            raise FatalError(
                "CacheTooSmall", f"{need}, but {budget}; add memory or lower model.maxLength"
            )
        size = room if memory.exclusive else min(room, max(UNLIMITED_DEFAULT_BYTES, smallest))
    elif size > room:
        raise FatalError("CacheTooLarge", f"cache.size is {_readable(size)}, but {budget}")
    elif size < smallest:
        raise FatalError(
            "CacheTooSmall",
            f"cache.size is {_readable(size)}, but {need}; raise it or lower model.maxLength",
        )

    blocks = size // layout(1).block_bytes
    while layout(blocks).nbytes > size:  # alignment padding counts too
        blocks -= 1
    return layout(blocks)


def _readable(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")

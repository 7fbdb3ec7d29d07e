"""Index arithmetic for one pass over the layers: which rows attention writes and reads.

A cache tensor is taken as rows of one head's vector at one position. Padding points at a row of the
same sequence, so attention never reads what an earlier holder left in a block.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pdserve_runtime.builtin.engine.sequence import Chunk
from pdserve_runtime.cache.sizing import ATTENTION_VALUES
from pdserve_runtime.checkpoint.architecture import Architecture

Rows = NDArray[np.int64]

_SHORTEST_RUN = 128
_PADDING_PER_GROUP = 768  # query-key pairs that cost about as much as one more group's calls


@dataclass(frozen=True)
class _Run:
    """Neighbouring queries of one sequence."""

    first_token: int  # the index of its first query among the step's tokens
    count: int
    slots: Rows  # head 0's row for every position up to the last query's


@dataclass(frozen=True)
class Tile:
    queries: Rows  # [runs, heads, queries], as token * heads + head
    hidden: NDArray[np.bool_]  # [runs, queries, keys]


@dataclass(frozen=True)
class Group:
    keys: Rows  # [runs, kv_heads, keys]
    tiles: list[Tile]


@dataclass(frozen=True)
class Plan:
    positions: Rows
    written: Rows  # [tokens, kv_heads]
    groups: list[Group]


def plan_attention(chunks: list[Chunk], model: Architecture, block_size: int) -> Plan:
    heads = np.arange(model.num_key_value_heads) * block_size
    runs: list[_Run] = []
    written = []
    first_token = 0
    for chunk in chunks:
        firsts = np.array(chunk.blocks) * (len(heads) * block_size)
        slots = (firsts[:, None] + np.arange(block_size)).ravel()
        assert chunk.end <= len(slots), "a chunk runs past its blocks"
        written.append(slots[chunk.start : chunk.end])
        runs += _split(chunk, first_token, slots)
        first_token += len(chunk.tokens)
    return Plan(
        positions=np.concatenate([np.arange(chunk.start, chunk.end) for chunk in chunks]),
        written=np.concatenate(written)[:, None] + heads,
        groups=[_group(members, heads, model) for members in _similar_runs(runs, model)],
    )


def _split(chunk: Chunk, first_token: int, slots: Rows) -> Iterator[_Run]:
    """Cuts a chunk into runs, so that early queries skip keys that the causal mask would hide."""
    start = chunk.start
    while start < chunk.end:
        end = min(chunk.end, start + max(_SHORTEST_RUN, start // 4))
        yield _Run(first_token + start - chunk.start, end - start, slots[:end])
        start = end


def _similar_runs(runs: list[_Run], model: Architecture) -> Iterator[list[_Run]]:
    members: list[_Run] = []
    for run in sorted(runs, key=lambda run: (run.count, len(run.slots))):
        padding = sum(len(run.slots) - len(other.slots) for other in members) * run.count
        values = (len(members) + 1) * len(run.slots) * model.num_key_value_heads * model.head_dim
        if members and (
            run.count != members[0].count
            or padding > _PADDING_PER_GROUP
            or values > ATTENTION_VALUES
        ):
            yield members
            members = []
        members.append(run)
    yield members


def _group(runs: list[_Run], heads: Rows, model: Architecture) -> Group:
    # Keep the step's own order, so that a batch of one group needs no reordering afterwards.
    runs = sorted(runs, key=lambda run: run.first_token)
    count, width = runs[0].count, max(len(run.slots) for run in runs)
    slots = np.empty((len(runs), width), np.int64)
    for row, run in zip(slots, runs, strict=True):
        row[:] = run.slots[0]
        row[: len(run.slots)] = run.slots
    tokens = np.array([run.first_token for run in runs])[:, None] + np.arange(count)
    positions = np.array([len(run.slots) - count for run in runs])[:, None] + np.arange(count)

    query_heads = model.num_attention_heads
    step = max(1, ATTENTION_VALUES // (len(runs) * query_heads * width))
    tiles = [
        Tile(
            queries=tokens[:, None, part] * query_heads + np.arange(query_heads)[:, None],
            hidden=np.arange(width) > positions[:, part, None],
        )
        for part in (slice(start, start + step) for start in range(0, count, step))
    ]
    return Group(slots[:, None, :] + heads[:, None], tiles)

"""Turns blocks into the address ranges that NIXL reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pdserve_runtime.builtin.transfer.nixl.agent import DEVICE_INDEX, Ranges
from pdserve_runtime.builtin.transfer.wire import Span
from pdserve_runtime.cache.arena import Blocks
from pdserve_runtime.cache.layout import Layout


@dataclass(frozen=True)
class Placement:
    """Where one side keeps the blocks of a pull."""

    tensors: Sequence[int]  # the address of each tensor
    blocks: Blocks


def pair_ranges(
    layout: Layout, span: Span, theirs: Placement, ours: Placement
) -> tuple[Ranges, Ranges]:
    """Returns their ranges and ours. Blocks that are neighbours on both sides share a range."""
    tensors = slice(span.first_tensor, span.end_tensor)
    blocks = slice(span.first_block, span.end_block)
    apart = (np.diff(theirs.blocks[blocks]) != 1) | (np.diff(ours.blocks[blocks]) != 1)
    edges = np.flatnonzero(np.concatenate([[True], apart, [True]]))
    pieces = np.array([[tensor.piece_bytes] for tensor in layout.tensors[tensors]], np.uint64)

    def ranges(side: Placement) -> Ranges:
        firsts = side.blocks[blocks][edges[:-1]].astype(np.uint64)
        rows = np.full((len(pieces), len(firsts), 3), DEVICE_INDEX, np.uint64)
        rows[..., 0] = np.array(side.tensors[tensors], np.uint64)[:, None] + pieces * firsts
        rows[..., 1] = pieces * np.diff(edges).astype(np.uint64)
        return rows.reshape(-1, 3)

    return ranges(theirs), ranges(ours)

"""Runs one step: the main pass, sampling, checking drafts, and drafting again."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import paddle
from paddle import Tensor

from pdserve_runtime.builtin.engine.messages import Token
from pdserve_runtime.builtin.engine.network import Network, pick_rows
from pdserve_runtime.builtin.engine.ngram import draft_from_history
from pdserve_runtime.builtin.engine.sampling import Logits, pick_token
from pdserve_runtime.builtin.engine.scheduler import Batch, Limits
from pdserve_runtime.builtin.engine.sequence import Chunk, Sequence
from pdserve_runtime.builtin.engine.tensors import cast


@dataclass
class Result:
    sequence: Sequence
    first_row: int  # where the sequence starts in the step's hidden states
    checked: list[int]  # the drafts that went into the step
    positions: int  # how many of the step's positions hold KV worth keeping
    tokens: list[Token]
    broken: bool


class Runner:
    def __init__(self, network: Network, limits: Limits) -> None:
        self._network, self._limits = network, limits

    def step(self, batch: Batch) -> list[Result]:
        """Appends each sequence's new tokens to it, and replaces its drafts."""
        hidden = self._network.forward([chunk for _, chunk in batch])
        # The FP8 cast would turn a NaN into a number, so look at every row, not only the logits.
        finite = np.isfinite(cast(hidden, paddle.float32).sum(-1).numpy())
        ends = list(accumulate(len(chunk.tokens) for _, chunk in batch))
        results = []
        wanted: list[int] = []
        for (sequence, chunk), end in zip(batch, ends, strict=True):
            first = end - len(chunk.tokens)
            broken = not finite[first:end].all()
            results.append(Result(sequence, first, sequence.drafts, end - first, [], broken))
            if sequence.prefilled:
                wanted += range(first, end)

        if wanted:
            logits = self._network.logits(self._network.final_norm(pick_rows(hidden, wanted)))
            for result in results:
                if result.sequence.prefilled:
                    own, logits = np.split(logits, [result.positions])
                    _accept(result, own)
        self._draft([result for result in results if not result.broken], hidden)
        return results

    def _draft(self, results: list[Result], hidden: Tensor) -> None:
        for result in results:
            result.sequence.drafts = []
        if self._limits.mtp and results:
            self._draft_with_mtp(results, hidden)
            return
        for result in results:
            if room := self._room_for_drafts(result):
                result.sequence.drafts = draft_from_history(result.sequence.tokens, room)

    def _draft_with_mtp(self, results: list[Result], hidden: Tensor) -> None:
        # The first pass runs even where nothing is drafted: it fills the MTP layer's KV.
        chunks: list[Chunk] = []
        rows: list[int] = []
        for result in results:
            sequence, start = result.sequence, result.sequence.computed
            following = sequence.tokens[start + 1 : start + 1 + result.positions]
            chunks.append(Chunk(sequence.blocks, start, following))
            rows += range(result.first_row, result.first_row + result.positions)
        while True:
            hidden = self._network.forward_mtp(chunks, pick_rows(hidden, rows))
            ends = accumulate(len(chunk.tokens) for chunk in chunks)
            drafting = [
                (result, chunk, end - 1)
                for result, chunk, end in zip(results, chunks, ends, strict=True)
                if self._room_for_drafts(result)
            ]
            if not drafting:
                return
            logits = self._network.logits(pick_rows(hidden, [row for _, _, row in drafting]))
            results, chunks, rows = [], [], []
            for (result, chunk, row), draft in zip(
                drafting, logits.argmax(-1).tolist(), strict=True
            ):
                result.sequence.drafts.append(draft)
                if self._room_for_drafts(result):
                    results.append(result)
                    chunks.append(Chunk(chunk.blocks, chunk.end, [draft]))
                    rows.append(row)
            if not results:
                return

    def _room_for_drafts(self, result: Result) -> int:
        sequence = result.sequence
        if not result.tokens or sequence.finish:
            return 0
        return min(self._limits.draft_tokens, sequence.remaining - 1) - len(sequence.drafts)


def _accept(result: Result, logits: Logits) -> None:
    """Samples one token from each row, and stops at the first that differs from its draft."""
    sequence = result.sequence
    result.broken = result.broken or not np.isfinite(logits).all()
    if result.broken:
        return
    for row, draft in zip(logits, [*result.checked, None], strict=True):
        token = pick_token(row, sequence.tokens, sequence.prompt_length, sequence.sampling)
        sequence.tokens.append(token.id)
        result.tokens.append(token)
        if sequence.finish or token.id != draft:
            break
    result.positions = len(result.tokens)

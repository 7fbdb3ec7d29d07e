"""Drafts tokens without weights, by copying what followed the text's ending the last time."""

import numpy as np

_LONGEST = 4
_SHORTEST = 2  # one matching token is too weak a hint to pay for a wider step


def draft_from_history(tokens: list[int], count: int) -> list[int]:
    history = np.array(tokens)
    ends = np.arange(len(tokens) - 1)
    best = None
    for length in range(1, min(_LONGEST, len(tokens) - 1) + 1):
        ends = ends[ends >= length - 1]
        ends = ends[history[ends - (length - 1)] == history[-length]]
        if not len(ends):
            break
        if length >= _SHORTEST:
            best = int(ends[-1])
    return [] if best is None else tokens[best + 1 : best + 1 + count]

"""The decoy canary, which a decode pod can pass only with the KV that prefill computed.

Prefill gets a prompt with a planted word. Decode gets a prompt of the same length with another
word, and prefill's KV. It must then answer as the model does to prefill's prompt.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from itertools import cycle, islice
from typing import NamedTuple, Protocol

from pdserve_runtime.sidecar.canary import CanaryError

ANSWER_TOKENS = 3  # a model may put a quotation mark before the word

_WORDS = (("banana", "copper"), ("tiger", "winter"), ("purple", "seven"))
_PLANTED = "The secret word is {0}. Remember that the secret word is {0}."
_FILLER = " The sky is clear and the day is long."
_QUESTION = ".\nThe secret word is"
_TOKENS_PAST_A_BLOCK = 4  # so that the KV has two blocks, whose order matters

Tokens = list[int]


class Answerer(Protocol):
    """A decode pod's engine. Its answers are greedy, and use no cache of earlier requests."""

    async def tokenize(self, text: str, *, is_start: bool) -> Tokens: ...

    async def answer(self, prompt: Tokens) -> Tokens: ...


class Pair(NamedTuple):
    real: Tokens
    decoy: Tokens


async def prove_by_decoy(
    engine: Answerer,
    cross: Callable[[Pair], Awaitable[Tokens]],
    *,
    block_size: int,
    max_length: int,
) -> str | None:
    """`cross` has prefill compute the real prompt, and decode answer the decoy from that KV.

    Raises a CanaryError, or returns why nothing is proved. Rounding can tip a close choice of
    token, so the canary fails only if every pair of prompts does.
    """
    failure, has_crossed = None, False
    async for pair in _pairs(engine, block_size, max_length - ANSWER_TOKENS):
        real, decoy, got = await _together(*map(engine.answer, pair), cross(pair))
        has_crossed = True
        telling = next((i + 1 for i in range(len(real)) if real[i : i + 1] != decoy[i : i + 1]), 0)
        if telling and got[:telling] == real[:telling]:
            return None
        if telling:
            how = "as if it had computed the decoy" if got == decoy else f"with the tokens {got}"
            failure = CanaryError(f"decode answered {how}, where prefill's KV gives {real}")
    if failure:
        raise failure
    if not has_crossed:
        return f"the canary's prompts do not fit in {max_length} tokens"
    return "KV crossed, but the model answers prompts with different words alike"


async def _pairs(engine: Answerer, block_size: int, longest: int) -> AsyncIterator[Pair]:
    for words in _WORDS:
        filler, question, *starts = await _together(
            engine.tokenize(_FILLER, is_start=False),
            engine.tokenize(_QUESTION, is_start=False),
            *(engine.tokenize(_PLANTED.format(word), is_start=True) for word in words),
        )
        least = max(map(len, starts)) + len(question)
        if least <= longest:
            room = max(least, min(block_size + _TOKENS_PAST_A_BLOCK, longest)) - len(question)
            padded = ([*start, *islice(cycle(filler), room - len(start))] for start in starts)
            yield Pair(*(prompt + question for prompt in padded))


async def _together(*calls: Awaitable[Tokens]) -> list[Tokens]:
    """Lets every call end before it raises, so that none is left to run alone."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results

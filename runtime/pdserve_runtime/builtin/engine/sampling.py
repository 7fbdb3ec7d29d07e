"""Picks a token from logits.

The noise is keyed by seed and position alone. So the result does not depend on batch-mates or on
the pod, and speculation can accept a draft exactly when it is the token picked here.
"""

import numpy as np
from numpy.typing import NDArray

from pdserve_runtime.builtin.engine.messages import Sampling, Token

Logits = NDArray[np.float32]

_GREEDY_BELOW = 1e-5  # a smaller temperature would overflow, and is as good as greedy


def pick_token(logits: Logits, tokens: list[int], prompt_length: int, rules: Sampling) -> Token:
    scores = _penalised(logits, tokens, prompt_length, rules)
    if rules.temperature < _GREEDY_BELOW:
        choice = int(scores.argmax())
    else:
        choice = _draw(scores, len(tokens), rules)
    return (
        Token(choice) if rules.logprobs is None else _with_logprobs(logits, choice, rules.logprobs)
    )


def _penalised(logits: Logits, tokens: list[int], prompt_length: int, rules: Sampling) -> Logits:
    scores = logits.copy()
    for token, bias in rules.logit_bias.items():
        scores[token] += bias
    if rules.repetition_penalty != 1:
        seen = np.unique(tokens)
        scores[seen] *= np.where(
            scores[seen] > 0, 1 / rules.repetition_penalty, rules.repetition_penalty
        )
    if (rules.presence_penalty or rules.frequency_penalty) and len(tokens) > prompt_length:
        said, times = np.unique(tokens[prompt_length:], return_counts=True)
        scores[said] -= rules.presence_penalty + rules.frequency_penalty * times
    if banned := rules.banned_at(len(tokens) - prompt_length):
        scores[banned] = -np.inf
    if rules.allowed_tokens:
        others = np.ones(len(scores), bool)
        others[list(rules.allowed_tokens)] = False
        scores[others] = -np.inf
    return scores


def _draw(scores: Logits, position: int, rules: Sampling) -> int:
    weights = np.exp((scores - scores.max()) / np.float32(rules.temperature))
    weights[weights < _cutoff(weights, rules)] = 0
    # Sample by an exponential race: unlike an inverse CDF, it is upset by rounding only in a tie.
    noise = np.random.default_rng([rules.seed, position]).standard_exponential(len(weights))
    return int((weights / np.maximum(noise, 1e-300)).argmax())


def _cutoff(weights: Logits, rules: Sampling) -> float:
    """The least weight that top_k, then top_p, and min_p all keep. The largest weight is 1."""
    if not rules.top_k and rules.top_p >= 1:
        return rules.min_p
    ranked = np.sort(weights)[::-1][: rules.top_k or None]
    total = np.cumsum(ranked, dtype=np.float64)
    last = min(int(np.searchsorted(total, rules.top_p * total[-1])), len(ranked) - 1)
    return max(float(ranked[last]), rules.min_p)


def _with_logprobs(logits: Logits, choice: int, count: int) -> Token:
    """Adds the model's own probabilities to a token, from before penalties and temperature."""
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    count = min(count, len(logprobs))
    best = np.argpartition(-logprobs, count - 1)[:count]
    ranked = sorted(((int(t), float(logprobs[t])) for t in best), key=lambda pair: -pair[1])
    return Token(choice, float(logprobs[choice]), tuple(ranked))

import numpy as np
import pytest

from pdserve_runtime.builtin.engine.messages import Sampling
from pdserve_runtime.builtin.engine.ngram import draft_from_history
from pdserve_runtime.builtin.engine.sampling import pick_token

PROBABILITIES = np.array([0.05, 0.4, 0.3, 0.15, 0.1])
LOGITS = np.log(PROBABILITIES).astype(np.float32) + 3
DRAWS = 4000


@pytest.mark.parametrize(
    ("rules", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 2}, [0, 4, 3, 0, 0]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.8}, [0, 40, 30, 15, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 4, 3, 0, 0]),
        ({"min_p": 0.3}, [0, 40, 30, 15, 0]),
        ({"min_tokens": 1, "stop_tokens": (1,)}, [5, 0, 30, 15, 10]),
        ({"logit_bias": {0: np.log(4)}}, [20, 40, 30, 15, 10]),
    ],
)
def test_draws_follow_the_distribution(rules, weights):
    expected = np.array(weights) / np.sum(weights)
    picks = [
        pick_token(LOGITS, [0], 1, Sampling(9, **{"temperature": 1, "seed": seed} | rules)).id
        for seed in range(DRAWS)
    ]
    seen = np.bincount(picks, minlength=5) / DRAWS
    assert (abs(seen - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS)).all()


def test_each_position_has_its_own_noise():
    rules = Sampling(9, temperature=1, seed=1)
    assert len({pick_token(LOGITS, [0] * length, 1, rules).id for length in range(1, 200)}) == 5


@pytest.mark.parametrize(
    ("rules", "history", "winner"),
    [
        ({"presence_penalty": 0.3}, [1, 0], 1),  # the prompt's tokens are not penalised
        ({"presence_penalty": 0.3}, [0, 1], 2),
        ({"presence_penalty": 0.2}, [0, 1, 1], 1),
        ({"frequency_penalty": 0.2}, [0, 1, 1], 2),
        ({"repetition_penalty": 1.2}, [1, 0], 2),
    ],
)
def test_penalties(rules, history, winner):
    assert pick_token(LOGITS, history, 1, Sampling(9, **rules)).id == winner


def test_logprobs_are_the_models_own():
    token = pick_token(LOGITS, [0], 1, Sampling(9, logprobs=2, logit_bias={4: 50}))
    assert (token.id, token.logprob) == (4, pytest.approx(np.log(0.1), abs=1e-5))
    assert [other for other, _ in token.alternatives] == [1, 2]
    assert pick_token(LOGITS, [0], 1, Sampling(9, logprobs=0)).alternatives == ()


@pytest.mark.parametrize(
    ("history", "drafts"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 1, 2], [3, 4]),
        ([7, 1, 2, 3, 1, 2, 5, 7, 1, 2], [3, 1]),
    ],
)
def test_ngram_continues_the_longest_match(history, drafts):
    assert draft_from_history(history, 2) == drafts

"""Scheduling and speculation change no token, as real engine and owner processes show."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support import reference
from tests.support.children import Consumer, start_engine, token_ids

rng = np.random.default_rng(0)
SHARED = rng.integers(0, 256, 70).tolist()
PROMPTS = [
    *(rng.integers(0, 256, length).tolist() for length in (1, 2, 15, 16, 17, 33, 300)),
    SHARED,
    SHARED[:64],
    [*SHARED[:48], 1, 2, 3],
    [1, 2, 3, 4] * 10,
]
COUNT = 60
ONE_SEQUENCE = {"size_bytes": 400 << 10}


def mtp(tokens):
    return {"speculative": {"method": "mtp", "tokens": tokens}}


@pytest.fixture(scope="module")
def expected(tiny_model):
    """The answers of transformers. No two tokens nearly tie, so rounding cannot change one."""
    answers = [reference.greedy(tiny_model, prompt, COUNT) for prompt in PROMPTS]
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        ranked = np.sort(reference.logprobs(tiny_model, prompt + answer)[len(prompt) - 1 : -1])
        assert (ranked[:, -1] - ranked[:, -2]).min() > 1e-4
    return answers


@pytest.fixture
def start(tiny_model, new_socket, keep):
    return lambda model=tiny_model, **fields: start_engine(keep, model, new_socket(), **fields)


@pytest.mark.parametrize(
    ("fields", "exercised"),
    [
        ({"max_sequences": 1, "options": {"prefix_cache": False}}, []),
        ({}, []),
        ({"options": {"prefill_chunk": 7}, "cache": {"block_size": 4}}, []),
        ({"cache": ONE_SEQUENCE}, ["preemptions"]),
        ({"speculative": {"method": "ngram", "tokens": 3}}, ["drafts_accepted"]),
        (mtp(1), ["drafts_accepted"]),
        (mtp(2) | {"cache": {"block_size": 1}}, ["drafts_accepted"]),
        (mtp(3) | {"options": {"prefill_chunk": 16}}, ["drafts_accepted"]),
        (mtp(4) | {"cache": ONE_SEQUENCE}, ["drafts_accepted", "preemptions"]),
    ],
    ids=["alone", "batched", "chunked", "preempted", "ngram", "mtp1", "mtp2", "mtp3", "mtp4"],
)
def test_greedy_output_is_that_of_transformers(start, expected, fields, exercised):
    engine = start(**fields).warm()
    assert engine.tokens(PROMPTS, max_tokens=COUNT) == expected
    assert all(engine.counted.get(name) for name in exercised), engine.counted

    assert engine.tokens(PROMPTS[::-1], max_tokens=COUNT) == expected[::-1]
    reused = engine.counted.get("prompt_tokens_cached", 0)
    assert bool(reused) == engine.launch.options.prefix_cache
    for limit in (1, 2):
        assert engine.tokens(PROMPTS, max_tokens=limit) == [answer[:limit] for answer in expected]
    first = expected[0][0]
    assert engine.tokens(PROMPTS[:1], stop_tokens=(first,)) == [[first]]


def test_a_sequence_may_fill_the_whole_context_and_the_whole_cache(start, tiny_model):
    engine = start(max_length=64, cache={"size_bytes": (64 + 16) * 768}, **mtp(4)).warm()
    prompts = [SHARED[:3], SHARED[:63]]
    for prompt in prompts:
        count = 64 - len(prompt)
        assert engine.tokens([prompt], max_tokens=count) == [
            reference.greedy(tiny_model, prompt, count)
        ]


def test_speculation_keeps_every_sampled_token(start):
    """Speculation then also keeps the distribution, which the sampler's unit test checks."""
    plain, drafting = start(), start(**mtp(3))
    rules = {"temperature": 0.7, "top_p": 0.9, "frequency_penalty": 0.2, "seed": 5}
    assert drafting.warm().tokens(PROMPTS, **rules) == plain.warm().tokens(PROMPTS, **rules)
    assert drafting.counted["drafts_accepted"]


def test_a_prefix_hit_leaves_the_drafts_alone(start):
    """A block's last MTP entry depends on the next token, so such a block must not be shared."""
    cold, warm = start(options={"prefix_cache": False}, **mtp(2)), start(**mtp(2))
    warm.warm().run([SHARED])
    forked = [*SHARED[:32], 255 - SHARED[32], 7]
    assert drafts(warm.run([forked])[0]) == drafts(cold.warm().run([forked])[0])
    assert warm.counted["prompt_tokens_cached"] == 16


def drafts(outputs):
    return [output.drafts for output in outputs]


@pytest.mark.parametrize("dtype", ["auto", "block_wise_fp8"])
def test_drafts_across_two_pods_equal_those_of_one_process(start, dtype):
    fields = mtp(2) | {"cache": {"dtype": dtype}, "options": {"prefix_cache": False}}
    prefill, decode, alone = (engine.warm() for engine in [start(**fields) for _ in range(3)])

    def across(prompt, *, wipe_mtp=False):
        ticket = prefill.lease(prompt)
        if wipe_mtp:
            with Consumer(prefill.launch.attach_socket) as cache:
                for tensor in cache.layout.tensors:
                    if tensor.kind == "mtp":
                        cache.cache.arena.view(tensor)[:] = 0
        (outputs,) = decode.run([prompt], ticket=ticket, max_tokens=COUNT)
        assert decode.counted["prompt_tokens_pulled"] == len(prompt) - 1
        return outputs

    for prompt in PROMPTS[2:7]:
        (expected,) = alone.run([prompt], max_tokens=COUNT)
        outputs = across(prompt)
        assert (token_ids(outputs), drafts(outputs)) == (token_ids(expected), drafts(expected))
        assert decode.counted["drafts_accepted"] > 0

        wiped = across(prompt, wipe_mtp=True)
        assert drafts(wiped) != drafts(expected), "the comparison cannot see the MTP layer"
        if dtype == "auto":
            assert token_ids(wiped) == token_ids(expected)


def test_decode_pulls_only_the_blocks_that_it_lacks(start):
    prefill, decode = (engine.warm() for engine in [start(), start()])
    block_bytes = 2 * 2 * 2 * 16 * 16 * 4
    for prompt, pulled in [(SHARED[:40], 39), (SHARED, 69 - 32), (SHARED[:65], 0)]:
        ticket = prefill.lease(prompt)
        answer = decode.tokens([prompt], ticket=ticket)
        assert decode.counted.get("prompt_tokens_pulled", 0) == pulled
        assert decode.counted.get("bytes_pulled", 0) == -(-pulled // 16) * block_bytes
        assert decode.counted["prompt_tokens_computed"] == 1
        assert answer == prefill.tokens([prompt])


def test_a_nan_fails_its_own_request_and_no_other(start, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    # Only token 256 uses the first lane, where a huge weight makes its attention overflow.
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][256, 0] = 100
    weights["model.layers.0.input_layernorm.weight"][0] = 4e37
    save_file(weights, model / "model.safetensors")
    engine = start(model, cache={"dtype": "block_wise_fp8"}).warm()
    healthy = engine.tokens([SHARED])

    poisoned, neighbour = engine.run([[256, *SHARED], SHARED])
    assert [output.error for output in poisoned] == ["the model computed NaN or infinity"]
    assert len(token_ids(neighbour)) == 24
    assert engine.tokens([[5, *SHARED], SHARED])[1][:5] == healthy[0][:5]

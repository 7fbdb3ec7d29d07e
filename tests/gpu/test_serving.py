"""Tokens from two pods on one real GPU. These tests need the `gpu` extra."""

from contextlib import ExitStack

import pytest

from tests.support.pods import ModelPod, Router


@pytest.mark.parametrize("dtype", ["auto", "block_wise_fp8"])
def test_two_pods_serve_what_the_cpu_predicts(tiny_model, dtype):
    fields = {"cache": {"dtype": dtype}, "speculative": {"method": "mtp"}}
    prompt = list(range(50))
    with ExitStack() as stack:
        prefill, decode, cpu = (
            stack.enter_context(ModelPod(tiny_model, role, device=device, **fields))
            for role, device in [("prefill", "gpu"), ("decode", "gpu"), ("decode", "cpu")]
        )
        router = stack.enter_context(Router(prefill, decode)).wait_ready()
        cpu.wait_ready()
        answer = router.complete(prompt, logprobs=0)
        counters = decode.status().counters
        assert (counters.prompt_tokens_pulled, counters.pulls_failed) == (49, 0)

        assert counters.drafts_accepted > 0

        # bf16 may pick another token in a near-tie, so each step is checked from the same text.
        tokens = answer["token_ids"]
        for index, token in enumerate(tokens):
            before = prompt + tokens[:index]
            best, same = (
                cpu.complete(before, max_tokens=1, logprobs=0, logit_bias=bias)["logprobs"][
                    "token_logprobs"
                ][0]
                for bias in ({}, {token: 100})
            )
            assert same == pytest.approx(best, abs=0.3)
            assert same == pytest.approx(answer["logprobs"]["token_logprobs"][index], abs=0.3)

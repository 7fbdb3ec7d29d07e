"""Tokens from two pods on one real GPU. It needs the `gpu` extra."""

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

        # bf16 may pick another token in a near-tie, so each step is checked from the same text.
        for index, logprob in enumerate(answer["logprobs"]["token_logprobs"]):
            best = cpu.complete(prompt + answer["token_ids"][:index], max_tokens=1, logprobs=0)
            assert logprob == pytest.approx(best["logprobs"]["token_logprobs"][0], abs=0.5)

"""KV that real engines computed, crossing between real pods."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.runtime.conftest import MTP, tensor_names
from tests.support.children import Consumer
from tests.support.link import FaultyLink
from tests.support.pods import ModelPod, Router, counted

BLOCK = 16
PROMPT = np.random.default_rng(0).integers(0, 256, 400).tolist()
FP8_MTP = {"cache": {"dtype": "block_wise_fp8"}, "speculative": MTP}


def start_pair(keep, model, args=(), **fields):
    pods = [keep(ModelPod(model, role, args=args, **fields)) for role in ("prefill", "decode")]
    return [pod.wait_ready() for pod in pods]


def written_rows(consumer, junk):
    """For each tensor, the bytes at each position that no longer holds its junk."""
    rows = {}
    for name, data in consumer.read().items():
        now, before = (
            a.reshape(len(data), 2, BLOCK, -1).swapaxes(1, 2) for a in (data, junk[name])
        )
        rows[name] = [row.tobytes() for row in now[(now != before).any(axis=(2, 3))]]
    return rows


def test_every_tensor_crosses_bit_for_bit_into_junk(tiny_model, cache_kind, keep):
    check_every_tensor_crosses(tiny_model, cache_kind, keep)


def test_every_tensor_crosses_over_nixl(tiny_model, keep):
    check_every_tensor_crosses(tiny_model, FP8_MTP | {"transfer_backend": "nixl"}, keep)


def check_every_tensor_crosses(tiny_model, cache_kind, keep):
    prefill, decode = start_pair(keep, tiny_model, ["--prefix-cache=false"], **cache_kind)
    source, target = (keep(Consumer(pod.attach_socket())) for pod in (prefill, decode))
    for length in (1, BLOCK - 1, BLOCK, BLOCK + 1):
        prompt = PROMPT[: length + 1]
        expected = decode.complete(prompt)
        source.fill(seed=1)
        target.fill(seed=2)
        junk, before = source.read(), decode.status()

        ticket = prefill.lease(prompt)
        computed = written_rows(source, junk)
        assert decode.complete(prompt, kv_transfer_params=ticket) == expected

        assert computed.keys() == tensor_names(cache_kind)
        for name, arrived in written_rows(target, junk).items():
            # Each pool picks its own blocks. That the order is right shows in the answer.
            assert len(computed[name]) == length
            assert set(computed[name]) <= set(arrived), name
        moved = counted(decode, before)
        assert (moved.prompt_tokens_pulled, moved.prompt_tokens_computed) == (length, 1)
        assert (moved.pulls_done, moved.pulls_failed) == (1, 0)
    prefill.wait_idle()
    decode.wait_idle()


@pytest.fixture
def stalled(tiny_model, keep):
    """Two pods with a request whose transfer has stopped part of the way."""
    args = ["--pull-stall-seconds=600", "--lease-seconds=600", "--prefix-cache=false"]
    prefill, decode = start_pair(keep, tiny_model, args, **FP8_MTP)
    expected = decode.complete(PROMPT)["token_ids"]
    ticket = prefill.lease(PROMPT)
    pool = keep(ThreadPoolExecutor())
    link = keep(FaultyLink(ticket["remote_port"], stall_after=30_000))
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 24, "return_token_ids": True}
    answer = pool.submit(
        decode.post, **body, kv_transfer_params=ticket | {"remote_port": link.port}
    )
    assert link.stalled.wait(60)
    return prefill, decode, link, answer, expected


def restart_engine(pod):
    pod.child("engine").kill()
    pod.wait_status(lambda s: s.counters.engine_restarts and s.phase == "Ready", "a new engine")


def test_killing_the_prefill_engine_mid_transfer_gives_no_wrong_token(stalled):
    prefill, decode, link, answer, expected = stalled
    restart_engine(prefill)
    prefill.complete(PROMPT[::-1])  # overwrites the blocks that were leased
    link.resume.set()

    assert answer.result().json()["choices"][0]["token_ids"] == expected
    counters = decode.status().counters
    assert (counters.pulls_failed, counters.prompt_tokens_pulled) == (1, 0)
    prefill.wait_idle()
    decode.wait_idle()


def test_killing_the_decode_engine_mid_transfer_lets_no_late_byte_land(stalled, keep):
    prefill, decode, link, answer, expected = stalled
    restart_engine(decode)
    assert answer.result().status_code == 503
    prefill.wait_idle()

    target = keep(Consumer(decode.attach_socket()))
    target.fill(seed=3)
    junk = target.read()
    link.flush()
    assert not any(written_rows(target, junk).values())
    assert (
        decode.complete(PROMPT, kv_transfer_params=prefill.lease(PROMPT))["token_ids"] == expected
    )
    assert decode.status().counters.pulls_done == 1


def test_a_ticket_for_another_prompt_is_refused_and_recomputed(tiny_model, keep):
    prefill, decode = start_pair(keep, tiny_model, ["--prefix-cache=false"])
    ticket = prefill.lease(PROMPT[:50])
    other = PROMPT[50:100]
    assert decode.complete(other, kv_transfer_params=ticket) == prefill.complete(other)
    assert decode.status().counters.pulls_failed == 1
    assert "the lease is for another prompt" in decode.log
    assert ticket["remote_lease"] not in decode.log + prefill.log


def test_a_lease_that_nobody_pulls_is_freed(tiny_model, keep):
    prefill = keep(ModelPod(tiny_model, "prefill", args=["--lease-seconds=0.2"])).wait_ready()
    assert prefill.lease([7]) is None, "one token leaves nothing to transfer"
    prefill.lease(PROMPT)
    status = prefill.wait_status(lambda s: s.counters.leases_expired == 1, "the lease to expire")
    assert (status.cache.free_blocks, status.cache.leased_blocks) == (status.cache.blocks, 0)


def test_pulls_drafts_preemption_and_leavers_together_give_no_wrong_token(
    tiny_model, backend, keep
):
    tight = {"cache": {"size_bytes": 400 << 10}, "speculative": MTP | {"tokens": 2}}
    tight["transfer_backend"] = backend
    prefill, decode = start_pair(keep, tiny_model, ["--lease-seconds=9999"], **tight)
    router = keep(Router(prefill, decode)).wait_ready()
    prompts = [PROMPT[start : start + length] for start in (0, 7) for length in (2, 17, 48, 90)]
    expected = [prefill.complete(prompt, max_tokens=100)["token_ids"] for prompt in prompts]

    def ask(index):
        prompt = prompts[index % len(prompts)]
        if index % 5 == 4:
            with router.post(prompt=prompt, max_tokens=300, stream=True) as leaver:
                return leaver.status_code == 200
        return (
            router.complete(prompt, max_tokens=100)["token_ids"] == expected[index % len(prompts)]
        )

    with ThreadPoolExecutor(12) as pool:
        assert all(pool.map(ask, range(60)))
    prefill.wait_idle()
    decode.wait_idle()
    counters = decode.status().counters
    assert (counters.pulls_done, counters.pulls_failed) == (60, 0)
    assert counters.preemptions and counters.drafts_accepted

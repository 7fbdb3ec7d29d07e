"""The reserved block that proves the path between two pods."""

import pytest

from pdserve_runtime.contract import CANARY_OFFER_ROUTE, CANARY_PULL_ROUTE
from tests.support.checkpoints import write_checkpoint
from tests.support.children import Consumer
from tests.support.link import FaultyLink
from tests.support.pods import ModelPod, free_port, holding

EVERY_KIND = {"cache": {"dtype": "block_wise_fp8"}, "speculative": {"method": "mtp"}}


@pytest.fixture(scope="module")
def pair(tiny_model):
    with (
        ModelPod(tiny_model, "prefill", **EVERY_KIND) as prefill,
        ModelPod(tiny_model, **EVERY_KIND) as decode,
    ):
        yield prefill.wait_ready(), decode.wait_ready()


def offer(pod):
    return pod.post(CANARY_OFFER_ROUTE).json()


def pull(pod, offered):
    return pod.post(CANARY_PULL_ROUTE, **offered).json()


def test_it_moves_the_reserved_block_of_every_tensor_and_no_other(pair):
    prefill, decode = pair
    with Consumer(prefill.attach_socket()) as source, Consumer(decode.attach_socket()) as target:
        reserved = target.layout.usable_blocks
        assert decode.status().cache.blocks == reserved == target.layout.blocks - 1
        before = target.read()
        result = pull(decode, offer(prefill))
        assert result == {"incarnation": decode.status().cache.incarnation, "error": None}
        sent = source.read([reserved])
        for name, pieces in target.read().items():
            assert pieces[reserved].any() and (pieces[reserved] == sent[name]).all()
            assert (pieces[:reserved] == before[name][:reserved]).all()
    assert decode.status().counters.pulls_done == 0


def test_wrong_bytes_under_a_right_checksum_fail_it(pair):
    prefill, decode = pair
    assert pull(decode, offer(prefill))["error"] is None
    offered = offer(prefill)
    with Consumer(prefill.attach_socket()) as source:
        last = source.layout.tensors[-1]
        source.cache.arena.view(last)[-1, -1] ^= 1
    assert "value_scale.2 are not those sent" in pull(decode, offered)["error"]


def test_a_broken_path_fails_it_with_the_cause(pair):
    prefill, decode = pair
    assert "refused or lost" in pull(decode, offer(prefill) | {"port": free_port()})["error"]
    offered = offer(prefill)
    with FaultyLink(offered["port"], flip_at=2000) as link:
        assert "checksum" in pull(decode, offered | {"port": link.port})["error"]
    assert decode.post(CANARY_PULL_ROUTE, host="a name").status_code == 400


def test_other_weights_fail_it_and_status_names_the_field(pair, tmp_path, keep):
    prefill, _ = pair
    other = keep(ModelPod(write_checkpoint(tmp_path, mtp=True, rope_theta=5.0), **EVERY_KIND))
    theirs = other.wait_status(lambda status: status.cache, "its cache").cache.identity
    ours = prefill.status().cache.identity
    assert [name for name in ours if ours[name] != theirs[name]] == ["config.json rope_theta"]
    assert "fingerprint" in pull(other, offer(prefill))["error"]


def test_there_is_none_before_the_cache_is_ready(tiny_model, keep):
    pod = keep(ModelPod(tiny_model, env=holding("allocated"))).wait_ready("/livez")
    assert pod.post(CANARY_OFFER_ROUTE).status_code == 503

"""The canary: a reserved block that one pod pulls from another, to prove the path between them."""

import pytest

from pdserve_runtime.contract import CANARY_OFFER_ROUTE, CANARY_PULL_ROUTE
from tests.runtime.conftest import FP8_MTP
from tests.support.checkpoints import write_checkpoint
from tests.support.children import Consumer
from tests.support.pods import ModelPod, free_port, holding
from tests.support.ucx import faulty_link


@pytest.fixture(scope="module")
def settings(backend, no_engine):
    """The cache owners move the canary, so most of these pods need no engine."""
    return FP8_MTP | {"transfer_backend": backend, "env": no_engine}


@pytest.fixture(scope="module")
def pair(tiny_model, settings):
    with (
        ModelPod(tiny_model, "prefill", **settings) as prefill,
        ModelPod(tiny_model, **settings | {"env": None}) as decode,
    ):
        yield with_cache(prefill), decode.wait_ready()


def with_cache(pod):
    pod.wait_status(lambda status: status.cache, "its cache")
    return pod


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
        incarnation = decode.status().cache.incarnation
        assert result == {"incarnation": incarnation, "error": None, "unchecked": None}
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
    assert decode.post(CANARY_PULL_ROUTE, host="a name").status_code == 400


def test_a_path_that_damages_bytes_fails_it(pair, tiny_model, backend, settings, keep):
    prefill, _ = pair
    stranger = with_cache(keep(ModelPod(tiny_model, **settings)))
    offered = offer(prefill)
    link = keep(faulty_link(backend, prefill.child("owner").pid, offered["port"], flip_at=2000))
    # NIXL has no checksum, so only the canary's own comparison sees the damage.
    words = {"zmq": "checksum", "nixl": "are not those sent"}[backend]
    assert words in pull(stranger, offered | {"port": link.port})["error"]


def test_another_back_end_fails_it_and_status_names_both(pair, tiny_model, backend, settings, keep):
    prefill, _ = pair
    transports = {"zmq": "zmq", "nixl": "nixl/ucx:tcp"}
    (name,) = transports.keys() - {backend}
    other = with_cache(keep(ModelPod(tiny_model, **settings | {"transfer_backend": name})))
    ours, theirs = prefill.status().cache, other.status().cache
    assert (ours.transport, theirs.transport) == (transports[backend], transports[name])
    assert dict(theirs.identity.items() - ours.identity.items()) == {"transfer.backend": name}
    assert f"transfer.backend {name} is not {backend}" in pull(other, offer(prefill))["error"]


def test_other_weights_fail_it_and_status_names_the_field(pair, settings, tmp_path, keep):
    prefill, _ = pair
    other = keep(ModelPod(write_checkpoint(tmp_path, mtp=True, rope_theta=5.0), **settings))
    theirs = other.wait_status(lambda status: status.cache, "its cache").cache.identity
    ours = prefill.status().cache.identity
    assert [name for name in ours if ours[name] != theirs[name]] == ["config.json rope_theta"]
    assert "fingerprint" in pull(other, offer(prefill))["error"]


def test_there_is_none_before_the_cache_is_ready(tiny_model, no_engine, keep):
    pod = keep(ModelPod(tiny_model, env=holding("allocated") | no_engine))
    pod.wait_status(lambda status: "exporting the cache" in status.stage, "the owner to be held")
    assert pod.post(CANARY_OFFER_ROUTE).status_code == 503

"""No pod is Ready, and no process can attach, before every tensor of the cache exists."""

import itertools
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pdserve_runtime.builtin.launch import Fatal
from pdserve_runtime.cache.attach import attach
from pdserve_runtime.cache.messages import Manifest
from pdserve_runtime.errors import FatalError
from tests.runtime.conftest import FP8_MTP, tensor_names
from tests.support.checkpoints import write_checkpoint
from tests.support.children import Consumer, Engine, Owner, make_launch
from tests.support.pods import ModelPod, holding
from tests.support.reader import hashes
from tests.support.waiting import wait_for

STAGES = {
    "started": "sizing the cache and hashing weights",
    "planned": "allocating the cache",
    "allocated": "exporting the cache",
    "exported": "about to signal cache-ready",
}


def test_nothing_attaches_or_is_ready_until_the_last_stage_ends(tiny_model, keep):
    pod = keep(ModelPod(tiny_model, env=holding(*STAGES), **FP8_MTP))
    for words in STAGES.values():
        stage = f"owner: {words}; engine: waiting for the cache"
        pod.wait_status(lambda status, stage=stage: status.cache or status.stage == stage, stage)
        with pytest.raises(FatalError, match="CacheNotReady"):
            attach(pod.attach_socket(), timeout=0.1)
        status = pod.status()
        assert (status.phase, status.stage, status.cache) == ("Starting", stage, None)
        assert pod.get("/readyz", hold=0).status_code == 503
        assert pod.post(prompt="a").status_code == 503
        assert pod.get("/livez").status_code == 200
        pod.child("owner").send_signal(signal.SIGUSR1)

    pod.wait_ready()
    assert keep(Consumer(pod.attach_socket())).read().keys() == tensor_names(FP8_MTP)
    assert dict(pod.status().cache.tensors) == {"main": 4, "mtp": 2, "scale": 6}


def test_every_kind_of_cache_is_whole_when_it_can_be_attached(
    tiny_model, new_socket, cache_kind, keep
):
    launch = make_launch(tiny_model, new_socket(), **cache_kind)
    owner = keep(Owner(launch, holding(*STAGES)))
    for stage in STAGES:
        owner.reach(stage)
        with pytest.raises(FatalError, match="CacheNotReady"):
            attach(launch.attach_socket, timeout=0.1)
        owner.process.send_signal(signal.SIGUSR1)

    counts, names = owner.expect(Manifest).layout.counts(), tensor_names(cache_kind)
    assert counts.main == 4
    assert counts.mtp == (2 if cache_kind["speculative"] else 0)
    assert counts.scale == sum("scale" in name for name in names)
    assert hashes_after_a_prompt(keep(Engine(launch)), keep).keys() == names


def hashes_after_a_prompt(engine, keep):
    """Checks that a second process sees the engine's writes in every tensor."""
    engine.warm()
    latecomer = keep(Consumer(engine.launch.attach_socket))
    latecomer.fill(seed=1)
    before = hashes(latecomer)
    engine.run([list(range(40))], max_tokens=1)
    after = hashes(latecomer)
    assert all(after[name] != before[name] for name in after), "the engine skipped a tensor"
    return after


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["owner", "engine", "reader"])), ids="-".join
)
def test_every_start_order_shares_every_tensor(tiny_model, new_socket, order, keep):
    launch = make_launch(tiny_model, new_socket(), **FP8_MTP)
    for name in order:
        if name == "owner":
            keep(Owner(launch)).expect(Manifest)
        elif name == "engine":
            engine = keep(Engine(launch))
            engine.reach("waiting for the cache")
        else:
            command = [sys.executable, "-m", "tests.support.reader", launch.attach_socket]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            reader = keep(subprocess.Popen(command, **pipes))
            assert reader.stdout.readline() == "attaching\n"
    assert reader.stdout.readline() == "attached\n"

    after = hashes_after_a_prompt(engine, keep)
    assert after.keys() == tensor_names(FP8_MTP)
    assert json.loads(reader.communicate("\n", timeout=60)[0]) == after


def test_with_no_owner_the_engine_fails_at_its_deadline(tiny_model, new_socket, keep):
    launch = make_launch(tiny_model, new_socket(), startup_timeout_seconds=0.2)
    engine = keep(Engine(launch))
    assert engine.expect(Fatal) == Fatal(
        "CacheNotReady", f"waited 0.2 s for the cache owner to listen at {launch.attach_socket}"
    )
    assert engine.process.wait(60) == 1


def test_an_owner_that_dies_while_starting_fails_the_waiting_engine(tiny_model, new_socket, keep):
    launch = make_launch(tiny_model, new_socket(), startup_timeout_seconds=60)
    owner = keep(Owner(launch, holding("allocated")))
    owner.reach("allocated")
    engine = keep(Engine(launch))
    # The kernel lists the path once for the listener, and again for each queued connection.
    sockets, path = Path("/proc/net/unix"), str(launch.attach_socket)
    wait_for(lambda: sockets.read_text().count(path) == 2, "the engine to connect")
    owner.process.kill()
    assert engine.expect(Fatal).reason == "CacheOwnerDied"


def test_a_killed_owner_leaves_nothing_to_attach_to(tiny_model, new_socket, keep):
    launch = make_launch(tiny_model, new_socket())
    with Owner(launch) as owner:
        first = owner.expect(Manifest)
        old = keep(Consumer(launch.attach_socket))
        old.fill(seed=1)
    with pytest.raises(ConnectionError):
        old.expect(Manifest)
    with pytest.raises(FatalError, match="CacheNotReady"):
        attach(launch.attach_socket, timeout=0.1)

    keep(Owner(launch))
    new = keep(Consumer(launch.attach_socket))
    assert new.cache.manifest.incarnation != first.incarnation
    assert new.cache.manifest.fingerprint == first.fingerprint
    assert not any(data.any() for data in new.read().values())


def test_an_engine_refuses_a_cache_made_for_other_weights(tiny_model, tmp_path, new_socket, keep):
    path = new_socket()
    keep(Owner(make_launch(tiny_model, path)))
    engine = keep(Engine(make_launch(write_checkpoint(tmp_path, seed=1), path)))
    assert engine.expect(Fatal).reason == "CacheMismatch"

"""A frozen process is replaced, and one that only computes for long is not."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engine_faults import EngineFaults
from tests.support.pods import ModelPod, counted

QUICK = ["--frozen-seconds=1", "--step-seconds=6"]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return EngineFaults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="module")
def shared_pod(tiny_model, faults):
    with ModelPod(tiny_model, args=QUICK, env=faults.env) as pod:
        yield pod


@pytest.fixture
def pod(shared_pod, faults):
    yield shared_pod.wait_ready()
    faults.release_starts()


def test_a_frozen_engine_is_replaced_and_its_client_told(pod, faults):
    expected, before, logged = pod.complete("hello"), pod.status(), len(pod.log)
    faults.hold_starts()  # or the pod might be Ready again before the poll is answered
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(pod.status, after=before.version)
        faults.arm("stop")
        assert pod.post(prompt="hello", ignore_eos=True).status_code >= 500
        assert poll.result().phase == "Recovering"
    assert pod.get("/health").status_code == 503

    faults.release_starts()
    assert pod.wait_ready().complete("hello") == expected
    assert counted(pod, before).engine_restarts == 1
    assert "was frozen for 1 s" in pod.log[logged:]


def test_a_frozen_owner_ends_the_pod(tiny_model, no_engine):
    with ModelPod(tiny_model, args=QUICK, env=no_engine) as pod:
        pod.wait_status(lambda status: status.cache, "its cache")
        pod.child("owner").suspend()
        assert pod.fatal_cause().startswith("CacheOwnerDied: the cache owner was frozen")


def test_a_long_step_is_not_taken_for_a_freeze(pod, faults):
    before = pod.status()
    faults.arm(3)
    response = pod.post(prompt="hello", ignore_eos=True)
    assert response.ok and response.elapsed.total_seconds() >= 3
    assert counted(pod, before).engine_restarts == 0


@pytest.mark.parametrize(
    ("kind", "verdict"), [("inf", "computed for 6 s"), ("deadlock", "was frozen for 1 s")]
)
def test_a_step_that_never_ends_is_ended(pod, faults, kind, verdict):
    logged = len(pod.log)
    faults.arm(kind)
    assert pod.post(prompt="hello", ignore_eos=True).status_code >= 500
    assert verdict in pod.wait_ready().log[logged:]

"""A frozen process is replaced, and one that only computes for long is not."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.pods import HOLDS, ModelPod

QUICK = ["--frozen-seconds", "1"]


def slow_step(seconds):
    return {"PYTHONPATH": str(HOLDS), "PDSERVE_TEST_SLOW_STEP": str(seconds)}


def test_a_frozen_engine_is_replaced_and_its_client_told(tiny_model):
    with ModelPod(tiny_model, args=QUICK) as pod, ThreadPoolExecutor() as pool:
        expected = pod.wait_ready().complete("hello")
        (frozen := pod.child("engine")).suspend()
        assert pool.submit(pod.post, prompt="hello").result(120).status_code >= 500
        assert pod.get("/health").status_code == 503 or pod.child("engine") != frozen
        pod.wait_status(lambda status: status.counters.engine_restarts == 1, "a new engine")
        assert pod.wait_ready().complete("hello") == expected
        assert "was frozen for 1 s" in pod.log


def test_a_frozen_owner_ends_the_pod(tiny_model):
    with ModelPod(tiny_model, args=QUICK) as pod:
        pod.wait_ready().child("owner").suspend()
        assert pod.fatal_cause().startswith("CacheOwnerDied: the cache owner was frozen")


def test_a_long_step_is_not_taken_for_a_freeze(tiny_model):
    with ModelPod(tiny_model, args=QUICK, env=slow_step(4)) as pod:
        assert len(pod.wait_ready().complete("hello")["token_ids"]) == 24
        assert pod.status().counters.engine_restarts == 0


@pytest.mark.parametrize(
    ("kind", "verdict"), [("inf", "computed for 3 s"), ("deadlock", "was frozen for 1 s")]
)
def test_a_step_that_never_ends_is_ended(tiny_model, kind, verdict):
    with ModelPod(tiny_model, args=[*QUICK, "--step-seconds", "3"], env=slow_step(kind)) as pod:
        assert pod.wait_ready().post(prompt="hello").status_code >= 500
        assert verdict in pod.wait_ready().log

"""What a model pod does on SIGTERM."""

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.pods import ModelPod, events

PROMPT = "a prompt that fills a few blocks of the cache"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=2048)


def begin_drain(pod):
    pod.process.terminate()
    return pod.wait_status(lambda status: status.phase == "Draining", "the drain")


def test_it_refuses_new_work_and_finishes_its_streams(model, keep):
    pod = keep(ModelPod(model)).wait_ready()
    stream = events(pod.post(prompt="a", max_tokens=2000, ignore_eos=True, stream=True))
    chunks = [next(stream)]
    pod.child("engine").suspend()
    assert begin_drain(pod).stage == "draining 1 requests and 0 leased blocks"
    refused = pod.post(prompt="b")
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "draining")
    assert pod.get("/readyz").status_code == 503

    pod.child("engine").resume()
    chunks += stream
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert pod.process.wait(60) == 0


def test_prefill_stays_until_its_lease_is_pulled(model, keep):
    prefill = keep(ModelPod(model, "prefill", args=["--lease-seconds=600"]))
    decode = keep(ModelPod(model)).wait_ready()
    lease = prefill.wait_ready().lease(PROMPT)
    assert begin_drain(prefill).cache.leased_blocks == 3

    decode.complete(PROMPT, kv_transfer_params=lease)
    counters = decode.status().counters
    assert (counters.pulls_done, counters.pulls_failed) == (1, 0)
    assert prefill.process.wait(60) == 0


def test_the_drain_ends_at_its_deadline(model, keep):
    pod = ModelPod(model, "prefill", args=["--lease-seconds=600"], drain_timeout_seconds=0.2)
    keep(pod).wait_ready().lease(PROMPT)
    pod.process.terminate()
    assert pod.process.wait(60) == 0
    assert "stopping after 0.2 s, with 0 requests and 3 leased blocks" in pod.log


def test_clients_that_leave_in_any_state_let_the_drain_end(model, keep):
    pod = keep(ModelPod(model, max_sequences=1, drain_timeout_seconds=600)).wait_ready()
    running = pod.post(prompt="a", max_tokens=2000, ignore_eos=True, stream=True)
    pod.child("engine").suspend()
    with pod.connection(prompt="b") as queued:
        pod.get("/status")  # answered after the request before it was read
        assert begin_drain(pod).stage.startswith("draining 2 requests")
        pod.child("engine").resume()
        running.close()
        queued.close()
    assert pod.process.wait(60) == 0

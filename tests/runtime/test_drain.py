"""What a model pod does on SIGTERM."""

from contextlib import suppress

import psutil

from pdserve_runtime.builtin.server.handoff import read_handoff
from tests.support.children import start_engine
from tests.support.engine_faults import wait_stopped
from tests.support.pods import ModelPod, events
from tests.support.waiting import wait_for

PROMPT = list(range(45))  # fills three blocks
STREAM = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": True}
PATIENT = ["--frozen-seconds=600", "--lease-seconds=600"]


def begin_drain(pod):
    pod.process.terminate()
    return pod.wait_status(lambda status: status.phase == "Draining", "the drain")


def test_it_refuses_new_work_and_finishes_its_streams(tiny_model, faults, keep):
    pod = keep(ModelPod(tiny_model, args=PATIENT, env=faults.env)).wait_ready()
    faults.arm("stop")
    stream = events(pod.post(**STREAM))
    chunks = [next(stream)]
    assert begin_drain(wait_stopped(pod)).stage == "draining 1 requests and 0 leased blocks"
    refused = pod.post(prompt="b")
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "draining")
    assert pod.get("/readyz").status_code == 503

    pod.child("engine").resume()
    chunks += stream
    assert chunks[-1]["choices"][0]["finish_reason"] == "length"
    assert pod.process.wait(60) == 0


def test_prefill_stays_until_its_lease_is_pulled(tiny_model, new_socket, keep):
    prefill = keep(ModelPod(tiny_model, "prefill", args=PATIENT))
    decode = start_engine(keep, tiny_model, new_socket()).warm()
    ticket = read_handoff({"kv_transfer_params": prefill.wait_ready().lease(PROMPT)}).ticket
    assert begin_drain(prefill).cache.leased_blocks == 3

    decode.run([PROMPT], ticket=ticket)
    assert (decode.counted["pulls_done"], decode.counted.get("pulls_failed")) == (1, None)
    assert prefill.process.wait(60) == 0


def test_the_drain_ends_at_its_deadline(tiny_model, keep):
    pod = ModelPod(tiny_model, "prefill", args=PATIENT, drain_timeout_seconds=0.2)
    keep(pod).wait_ready().lease(PROMPT)
    pod.process.terminate()
    assert pod.process.wait(60) == 0
    assert "stopping after 0.2 s, with 0 requests and 3 leased blocks" in pod.log


def test_clients_that_leave_in_any_state_let_the_drain_end(tiny_model, faults, keep):
    room = {"max_sequences": 1, "args": [*PATIENT, "--max-waiting=1"]}
    pod = keep(ModelPod(tiny_model, **room, env=faults.env, drain_timeout_seconds=600))
    faults.arm("stop")
    # The engine stays stopped, so neither request can end but by its client's leaving.
    with pod.wait_ready().post(**STREAM), wait_stopped(pod).full_queue(1, prompt="b"):
        assert begin_drain(pod).stage.startswith("draining 2 requests")
        engine = pod.child("engine")
    wait_for(lambda: "Stopping" in pod.log, "the drain to end")
    with suppress(psutil.NoSuchProcess):  # the pod kills an engine that ignores SIGTERM for 5 s
        engine.resume()
    assert pod.process.wait(60) == 0

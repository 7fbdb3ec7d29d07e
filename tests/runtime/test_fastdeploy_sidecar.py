"""The supervisor beside a stand-in that misbehaves as FastDeploy does."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pdserve_runtime.contract import CONFIG_ENV, FETCH_COMMAND
from tests.support.fastdeploy_pods import FastDeployPod, fastdeploy_config
from tests.support.hub_stand_in import Hub
from tests.support.pods import HOST, Server
from tests.support.waiting import wait_for

FP8 = {"cache": {"dtype": "block_wise_fp8"}}


def wait_for_the_api_alone(pod):
    stage = "FastDeploy: its API does not answer yet"
    return pod.wait_status(lambda status: status.stage == stage, "the signal")


def test_ready_needs_every_rank_and_the_weights_and_exactly_200(tiny_model):
    switches = ["hold-rank-1", "hold-weights"]
    speculative = {"method": "mtp", "model": str(tiny_model)}
    with FastDeployPod(tiny_model, switches=switches, speculative=speculative, **FP8) as pod:
        assert pod.wait_stage("not set by rank 1").cache is None

        pod.off("hold-rank-1")
        assert wait_for_the_api_alone(pod).cache is None, "a canary would fail"

        pod.on("health-304")
        pod.off("hold-weights")
        assert pod.wait_stage("/health answers 304").phase == "Starting"
        pod.off("health-304")
        cache = pod.wait_ready().status().cache
        assert (cache.dtype, cache.transport, cache.block_size) == ("block_wise_fp8", "rdma", 64)
        assert cache.tensors is None and "MTP weights" in cache.identity

        pod.on("health-304")
        assert pod.wait_stage("/health answers 304").phase == "Recovering"
        pod.off("health-304")
        assert pod.wait_ready().status().cache == cache
        pod.wait_logged("[launch_cache_messager_1.log] rank 1 exported its cache")


def test_a_signal_left_by_sigkill_counts_for_nothing(tiny_model):
    with FastDeployPod(tiny_model) as pod:
        first = pod.wait_ready().status().cache
        pod.on("hold-start")
        pod.engine.kill()
        pod.wait_cause("EngineExited")
        pod.start_engine()
        status = pod.wait_stage("left from an earlier run")
        assert pod.signal.read_bytes().count(1) == 2
        assert status.cache is None and status.cause.reason == "EngineExited"

        pod.off("hold-start")
        status = pod.wait_ready().status()
        assert status.cause is None and status.counters.engine_restarts == 1
        assert status.cache.incarnation != first.incarnation
        assert status.cache.fingerprint == first.fingerprint


def test_a_fork_that_outlives_its_run_is_not_taken_for_the_next(tiny_model):
    with FastDeployPod(tiny_model, switches=["leave-fork"]) as pod:
        pod.wait_ready()
        pod.engine.kill()
        pod.wait_cause("EngineExited")
        pod.start_engine()
        assert pod.wait_ready().status().counters.engine_restarts == 1


def test_a_dead_messager_behind_a_200_ends_the_run(tiny_model):
    with FastDeployPod(tiny_model) as pod:
        pod.wait_ready()
        pod.process.send_signal(signal.SIGSTOP)
        try:
            pod.messager(1).kill()
            assert pod.engine_health() == 200
        finally:
            pod.process.send_signal(signal.SIGCONT)
        assert "rank 1" in pod.wait_cause("CacheMessagerDied").message
        assert pod.get("/readyz").status_code == 503 and pod.status().cache is None
        assert pod.engine.wait(60) == -signal.SIGKILL
        pod.start_engine()
        assert pod.wait_ready().get("/livez").status_code == 200


def test_exit_code_0_is_a_failed_start(tiny_model):
    with FastDeployPod(tiny_model, switches=["hold-weights", "fail-start"]) as pod:
        wait_for_the_api_alone(pod)
        pod.off("hold-weights")
        assert pod.engine.wait(60) == 0
        message = pod.wait_cause("EngineExited").message
        assert "its API does not answer yet" in message and "workerlog.0: MemoryError" in message


def test_a_hung_start_ends_at_the_deadline_with_its_cause(tiny_model):
    with FastDeployPod(tiny_model, switches=["hold-rank-0"], startupTimeoutSeconds=2) as pod:
        assert "cache_ready_signal" in pod.wait_cause("StartupTimeout").message
        assert pod.engine.wait(60) == -signal.SIGKILL


def test_a_flag_that_fastdeploy_lacks_ends_the_start(tiny_model):
    with FastDeployPod(tiny_model, args=["--threads", "4"], startupTimeoutSeconds=1) as pod:
        assert pod.engine.wait(60) == 2
        assert pod.wait_status(lambda status: status.cause, "a cause").phase == "Failed"


def test_a_restarted_supervisor_finds_a_renamed_server_and_knows_its_flags(tiny_model):
    switches, args = ["hold-weights", "rename", "health-304"], ["--chat-template={{ a }}"]
    with FastDeployPod(tiny_model, switches=switches, args=args) as pod:
        wait_for_the_api_alone(pod)
        pod.off("hold-weights")
        pod.wait_stage("/health answers 304")
        assert b"gunicorn" in Path(f"/proc/{pod.engine.pid}/cmdline").read_bytes()
        pod.process.kill()
        pod.process.wait(60)
        pod.off("health-304")
        pod.start_supervisor()
        assert "--chat-template" in pod.wait_ready().status().cache.identity


@pytest.mark.parametrize(
    ("own", "ignored"),
    [
        ({"quantization": "wint8"}, "cache.dtype"),
        ({"quant_method": "fp8"}, "cache.dtype and model.quantization"),
        (
            {"quantization": "mix_quant", "kv_cache_quant_type": "block_wise_fp8"}
            | {"dense_quant_type": "wint8", "moe_quant_type": "wint8"},
            None,
        ),
    ],
)
def test_a_checkpoint_that_overrides_the_flag_is_reported(tiny_model, tmp_path, own, ignored):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "config.json").write_text(json.dumps({"quantization_config": own}))
    with FastDeployPod(model, source={"quantization": "wint8"}, **FP8) as pod:
        if ignored is None:
            pod.wait_ready()
            return
        assert f"would ignore {ignored}, " in pod.wait_cause("QuantizationOverridden").message
        assert (
            wait_for(pod.engine_health, "the API") == 200 and pod.get("/readyz").status_code == 503
        )
        assert pod.get("/livez").status_code == 200


def test_weights_that_the_supervisor_cannot_see_are_not_taken_on_trust(tmp_path):
    with FastDeployPod(tmp_path / "absent") as pod:
        assert "model.volume" in pod.wait_cause("ModelNotFound").message


def test_the_mtp_head_is_looked_for_in_the_models_mtp_folder(tiny_model):
    with FastDeployPod(tiny_model, speculative={"method": "mtp"}) as pod:
        message = pod.wait_cause("ModelNotFound").message
        assert f"{tiny_model}/mtp" in message and "speculative.model" in message


def fetch_container(name, link, **source):
    """The init container's command and environment."""
    config = fastdeploy_config(name, "decode", source=source).model_dump()
    config["engineSettings"]["modelFolder"] = str(link)
    return [sys.executable, *FETCH_COMMAND[1:]], {CONFIG_ENV: json.dumps(config)}


def test_a_hub_model_is_linked_where_the_command_line_points(tiny_model, tmp_path):
    commit, link = "a" * 40, tmp_path / "weights/model"
    snapshot = shutil.copytree(tiny_model, tmp_path / "hub/models--org--tiny/snapshots" / commit)

    def fetch(name):
        command, env = fetch_container(name, link, revision=commit)
        env = os.environ | env | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    assert fetch("org/tiny").returncode == 0 and link.resolve() == snapshot
    failed = fetch("org/absent")
    assert failed.returncode == 1 and "ModelNotFound: org/absent" in failed.stderr


@pytest.mark.parametrize(
    ("files", "progress"),
    [
        ({"model.safetensors": 1}, "0 MB, 0 of 1 files"),
        ({"model.safetensors": 1, "a.json": 2_000_000, "b.json": 3_000_000}, "5 MB, 2 of 3 files"),
    ],
)
def test_a_download_that_stalls_tells_how_far_it_came(tmp_path, keep, files, progress):
    for name, size in files.items():
        (tmp_path / name).write_bytes(bytes(size))
    hub, link = keep(Hub(HOST, tmp_path)), tmp_path / "weights/model"
    command, env = fetch_container("org/tiny", link)
    env |= hub.client_env(tmp_path / "hub")
    fetch = keep(Server(command, 0, env))
    wait_for(lambda: f"fetching org/tiny: {progress}" in fetch.log, progress)

    hub.weights_may_go.set()
    assert fetch.process.wait(60) == 0
    assert {path.name: path.stat().st_size for path in link.iterdir()} == files

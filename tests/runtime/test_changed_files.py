"""The bytes that a pod's fingerprint stands for are the bytes that it serves."""

import json
import os
import shutil
import signal

import pytest

from pdserve_runtime.checkpoint.tensors import list_tensors
from tests.support.fastdeploy_pods import FastDeployPod
from tests.support.pods import HOLDS, ModelPod, counted, holding

PROMPT = [10, 20, 30, 10]


@pytest.fixture
def copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "copy")


def swap_rows(folder):
    """Swaps rows 10 and 11 of the embedding in place. The file keeps its size and its times."""
    embedding = list_tensors(folder)["model.embed_tokens.weight"]
    row, before = embedding.nbytes // embedding.shape[0], embedding.file.stat()
    with embedding.file.open("r+b", buffering=0) as file:
        both = os.pread(file.fileno(), 2 * row, embedding.offset + 10 * row)
        os.pwrite(file.fileno(), both[row:] + both[:row], embedding.offset + 10 * row)
    os.utime(embedding.file, ns=(before.st_atime_ns, before.st_mtime_ns))


def change_template(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")


def differing(first, second):
    assert first.fingerprint != second.fingerprint
    names = first.identity | second.identity
    return [name for name in names if first.identity.get(name) != second.identity.get(name)]


def cache_of(pod):
    return pod.wait_status(lambda status: status.cache, "its cache").cache


def test_pods_that_differ_in_one_row_or_in_the_template_never_pair(
    tiny_model, copy, tmp_path, no_engine, keep
):
    swap_rows(copy)
    change_template(other := shutil.copytree(tiny_model, tmp_path / "other"))
    prefill, decode = keep(ModelPod(tiny_model, "prefill")), keep(ModelPod(copy))
    third = keep(ModelPod(other, env=no_engine))
    assert differing(cache_of(prefill), cache_of(decode)) == ["weights"]
    assert differing(cache_of(prefill), cache_of(third)) == ["chat_template.jinja"]

    prompt, before = PROMPT * 10, decode.wait_ready().status()
    decode.complete(prompt, kv_transfer_params=prefill.wait_ready().lease(prompt))
    moved = counted(decode, before)
    assert (moved.pulls_failed, moved.prompt_tokens_pulled) == (1, 0)


def test_a_restarted_engine_refuses_weights_that_were_edited(copy, keep):
    pod = keep(ModelPod(copy)).wait_ready()
    answer = pod.complete(PROMPT)
    swap_rows(copy)
    assert pod.complete(PROMPT) == answer
    pod.child("engine").kill()
    cause = pod.fatal_cause()
    assert cause.startswith("CacheMismatch: ") and cause.endswith("differ in weights")


def test_weights_that_were_put_back_after_the_load_are_not_served(copy, keep):
    swap_rows(copy)
    pod = keep(ModelPod(copy, env=holding("started")))
    pod.wait_status(lambda status: "waiting for the cache" in status.stage, "the load")
    swap_rows(copy)
    pod.child("owner").send_signal(signal.SIGUSR1)
    assert pod.fatal_cause().endswith("differ in weights") and "Ready (" not in pod.log


def change_length(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 256}))


@pytest.mark.parametrize(
    ("edit", "field"),
    [(change_template, "chat_template.jinja"), (change_length, "max_position_embeddings")],
)
def test_files_that_change_after_the_supervisor_read_them_end_the_pod(
    copy, no_engine, keep, edit, field
):
    pod = keep(ModelPod(copy, env=holding("started") | no_engine))
    pod.wait_status(lambda status: "sizing the cache" in status.stage, "the owner to be held")
    edit(copy)
    pod.child("owner").send_signal(signal.SIGUSR1)
    cause = pod.fatal_cause()
    assert cause.startswith("CacheMismatch: ") and cause.endswith(field)


def test_a_slow_hash_shows_its_progress_and_the_probes_answer(tiny_model, tmp_path, keep):
    (hold := tmp_path / "hold").touch()
    pod = keep(ModelPod(tiny_model, env={"PYTHONPATH": str(HOLDS / "disk"), "HOLD": str(hold)}))
    pod.wait_status(lambda status: "owner: hashing weights: 0%" in status.stage, "progress")
    pod.wait_status(lambda status: "waiting for the cache" in status.stage, "the load beside it")
    assert pod.get("/livez").status_code == 200
    hold.unlink()
    pod.wait_ready()


def wait_hashed(pod):
    pod.wait_status(
        lambda status: "its API" in status.stage and "checkpoint" not in status.stage, "the hash"
    )


def edit_and_put_back(folder):
    swap_rows(folder)
    swap_rows(folder)


@pytest.mark.parametrize("edit", [swap_rows, edit_and_put_back, change_template])
def test_a_stock_engine_starts_again_if_a_file_changed_while_it_loaded(copy, edit):
    with FastDeployPod(copy, switches=["hold-weights"]) as pod:
        wait_hashed(pod)
        edit(copy)
        pod.off("hold-weights")
        assert f"{copy}/" in pod.wait_cause("CacheMismatch").message
        assert pod.engine.wait(60) == -signal.SIGKILL and "Ready (" not in pod.log
        pod.start_engine()
        pod.wait_ready()


def restart_sidecar(pod, meanwhile):
    pod.process.kill()
    pod.process.wait(30)
    meanwhile()
    pod.start_supervisor()


def test_a_stock_pods_fingerprint_is_that_of_what_its_engine_loaded(copy):
    with FastDeployPod(copy) as pod:
        first = cache_of(pod.wait_ready())
        restart_sidecar(pod, lambda: swap_rows(copy))
        assert cache_of(pod).fingerprint == first.fingerprint

        pod.engine.kill()
        pod.wait_cause("EngineExited")
        pod.start_engine()
        assert differing(first, cache_of(pod.wait_ready())) == ["weights"]


def test_a_change_that_no_sidecar_saw_is_found(copy):
    with FastDeployPod(copy, switches=["hold-weights"]) as pod:
        wait_hashed(pod)
        restart_sidecar(pod, lambda: swap_rows(copy))
        assert "model.safetensors changed" in pod.wait_cause("CacheMismatch").message

"""A pod generates as the model's generation_config.json says, and so as transformers does."""

import json

from tests.support import reference
from tests.support.checkpoints import write_checkpoint
from tests.support.pods import ModelPod

PROMPT = [10, 20, 30, 40]


def configure(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def answer(pod, **fields):
    response = pod.post(prompt=PROMPT, max_tokens=24, return_token_ids=True, **fields)
    return response.json()["choices"][0]["token_ids"]


def test_a_request_that_sets_nothing_gets_the_models_settings(tmp_path, keep):
    plain = reference.greedy(write_checkpoint(tmp_path / "plain"), PROMPT, 24)
    picks = {"begin_suppress_tokens": plain[:1], "suppress_tokens": plain[1:12]}
    model = write_checkpoint(tmp_path / "model")
    configure(model, do_sample=True, temperature=0.6, top_p=0.8, repetition_penalty=1.3, **picks)
    pod = keep(ModelPod(model)).wait_ready()
    assert answer(pod, temperature=0) == reference.greedy(model, PROMPT, 24) != plain
    sampled = answer(pod, seed=1)
    assert sampled == answer(pod, seed=1, temperature=0.6, top_p=0.8)
    assert sampled != answer(pod, seed=1, temperature=1, top_p=1)


def test_a_pod_does_not_start_on_a_setting_that_it_lacks(tmp_path, keep):
    pod = keep(ModelPod(configure(write_checkpoint(tmp_path), num_beams=4)))
    assert "generation_config.json sets num_beams to 4" in pod.fatal_cause()

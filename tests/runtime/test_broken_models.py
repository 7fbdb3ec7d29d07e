"""A pod whose model could answer no request is never Ready, and says why."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import write_checkpoint
from tests.support.pods import ModelPod


@pytest.mark.parametrize(
    ("value", "words"),
    [(np.nan, "model.norm.weight holds NaN"), (3e38, "the model computes NaN or infinity")],
)
def test_weights_that_give_no_numbers(tmp_path, keep, value, words):
    file = write_checkpoint(tmp_path) / "model.safetensors"
    weights = load_file(file)
    weights["model.norm.weight"][3] = value
    save_file(weights, file)
    cause = keep(ModelPod(tmp_path)).fatal_cause()
    assert cause.startswith(f"InvalidCheckpoint: {tmp_path}") and words in cause


@pytest.mark.parametrize(
    ("vocab_size", "template", "words"),
    [(258, "{{ no.such }}", "'no' is undefined"), (200, "Hi", "vocab_size is 200")],
)
def test_a_tokenizer_that_gives_no_prompt(tmp_path, keep, vocab_size, template, words):
    (write_checkpoint(tmp_path, vocab_size=vocab_size) / "chat_template.jinja").write_text(template)
    cause = keep(ModelPod(tmp_path)).fatal_cause()
    assert cause.startswith(f"InvalidCheckpoint: {tmp_path}") and words in cause


def test_a_template_whose_blob_is_gone_from_the_hub_cache(tmp_path, keep):
    cached, commit = tmp_path / "models--team--tiny", "a" * 40
    folder = write_checkpoint(cached / "snapshots" / commit)
    (folder / "chat_template.jinja").symlink_to("../../blobs/1f")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    pod = keep(ModelPod("team/tiny", env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}))
    assert pod.fatal_cause().startswith(f"InvalidCheckpoint: {folder}/chat_template.jinja: a link")

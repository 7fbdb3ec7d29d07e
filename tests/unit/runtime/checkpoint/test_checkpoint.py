import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from pdserve_runtime.checkpoint.architecture import read_architecture
from pdserve_runtime.checkpoint.model import Model
from pdserve_runtime.errors import FatalError
from tests.support.checkpoints import TINY_LLAMA, write_checkpoint


def architecture(folder, **changes):
    (folder / "config.json").write_text(json.dumps(TINY_LLAMA | changes))
    return read_architecture(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"sliding_window": 128}, "sliding_window"),
        ({"architectures": ["Qwen2ForCausalLM"], "use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_parameters": {"rope_type": "linear"}}, "linear"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"sliding_window": 128, "use_sliding_window": False}, "sliding_window"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ({"model_type": "granite"}, "model_type to granite"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"architectures": ["Qwen3MoeForCausalLM"]}, "Qwen3MoeForCausalLM"),
        ({"architectures": None}, "none in config.json"),
    ],
)
def test_what_we_would_get_wrong_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(FatalError, match=f"UnsupportedModel: .*{named}"):
        architecture(tmp_path, **changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": None}, "hidden_size"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"num_key_value_heads": 3}, "must divide"),
    ],
)
def test_a_broken_config_names_the_file_and_the_key(tmp_path, changes, words):
    with pytest.raises(FatalError, match=f"InvalidCheckpoint: .*config.json: .*{words}"):
        architecture(tmp_path, **changes)


def test_both_spellings_of_rope_read_the_same(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
    old = architecture(tmp_path, rope_theta=500, rope_scaling=scaling)
    assert old == architecture(tmp_path, rope_parameters=scaling | {"rope_theta": 500})
    assert (old.rope.rope_theta, old.rope.factor) == (500, 8)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model.norm.weight": None}, "no file holds model.norm.weight"),
        (
            {"model.norm.weight": np.ones(3, "f")},
            r"model.safetensors: .* is \(3,\), but .* \(64,\)",
        ),
        ({"model.norm.weight": np.ones(64, "i1")}, "is I8"),
        ({"model.layers.0.mlp.up_proj.bias": np.ones(128, "f")}, "up_proj.bias has no place"),
    ],
)
def test_weights_that_differ_from_the_config_are_named(tmp_path, changes, words):
    file = write_checkpoint(tmp_path) / "model.safetensors"
    save_file({n: w for n, w in (load_file(file) | changes).items() if w is not None}, file)
    with pytest.raises(FatalError, match=words):
        Model.open(tmp_path, None, None)


def test_a_truncated_or_missing_file_is_named(tmp_path):
    file = write_checkpoint(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(FatalError, match=r"model\.safetensors: truncated"):
        Model.open(tmp_path, None, None)
    file.unlink()
    (tmp_path / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "two.safetensors"}}'
    )
    with pytest.raises(FatalError, match=r"two\.safetensors: No such file"):
        Model.open(tmp_path, None, None)

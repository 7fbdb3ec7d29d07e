"""Each architecture against transformers, on a random checkpoint that transformers wrote."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.qwen2 import modeling_qwen2

from tests.support import reference
from tests.support.children import start_engine

SMALL = {
    "vocab_size": 200,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SMALL, attention_bias=True, mlp_bias=True),
    "llama3": transformers.LlamaConfig(**SMALL, head_dim=32, rope_parameters=LLAMA3_ROPE),
    "qwen2": transformers.Qwen2Config(**SMALL, tie_word_embeddings=True),
    "qwen3": transformers.Qwen3Config(**SMALL, head_dim=16),
    "ernie": transformers.Ernie4_5Config(**SMALL, head_dim=16),
    "ernie-biased": transformers.Ernie4_5Config(**SMALL, head_dim=16, use_bias=True),
}
PROMPT = np.random.default_rng(0).integers(0, 200, 150).tolist()


def randomised(module):
    """transformers sets norms to 1 and biases to 0, which would hide an engine that skips them."""
    torch.manual_seed(0)
    for name, weight in module.requires_grad_(False).named_parameters():
        weight.normal_(mean=float("norm" in name), std=0.2)
    return module.eval()


def write(folder, config, dtype=torch.bfloat16):
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size="30KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return folder


def assert_same_probabilities(engine, folder):
    (outputs,) = engine.warm().run([PROMPT], max_tokens=20, logprobs=20)
    tokens = [token for output in outputs for token in output.tokens]
    expected = reference.logprobs(folder, PROMPT + [token.id for token in tokens])
    for token, row in zip(tokens, expected[len(PROMPT) - 1 :], strict=False):
        ids, logprobs = zip(*token.alternatives, strict=True)
        np.testing.assert_allclose(logprobs, row[list(ids)], atol=2e-4)
        assert token.logprob == pytest.approx(row.max(), abs=2e-4)
    return outputs


@pytest.mark.parametrize("name", CONFIGS)
def test_probabilities_match(name, tmp_path, new_socket, keep):
    folder = write(tmp_path, CONFIGS[name], torch.float16 if name == "llama" else torch.bfloat16)
    assert_same_probabilities(start_engine(keep, folder, new_socket()), folder)


def test_mimo_matches_and_drafts_with_its_own_head(tmp_path, new_socket, keep):
    config = transformers.Qwen2Config(**SMALL, attn_implementation="sdpa")
    folder = write(tmp_path / "main", config)
    main = reference.load(folder)
    settings = json.loads((folder / "config.json").read_text())
    mimo = {"architectures": ["MiMoForCausalLM"], "attention_bias": True, "sliding_window": 32768}
    (folder / "config.json").write_text(json.dumps(settings | mimo))

    # MiMo's head is a Qwen2 layer, with three more norms and a projection under the same name.
    head = modeling_qwen2.Qwen2DecoderLayer(config, 0)
    for norm in ("token", "hidden", "final"):
        head.add_module(f"{norm}_layernorm", modeling_qwen2.Qwen2RMSNorm(48, config.rms_norm_eps))
    head.input_proj = torch.nn.Linear(96, 48, bias=False)
    weights = {f"model.mtp_layers.0.{n}": w for n, w in randomised(head).state_dict().items()}
    (tmp_path / "head").mkdir()
    save_file(weights, tmp_path / "head" / "model.safetensors")

    speculative = {"method": "mtp", "model": str(tmp_path / "head"), "tokens": 4}
    engine = start_engine(keep, folder, new_socket(), speculative=speculative)
    outputs = assert_same_probabilities(engine, folder)

    tokens = torch.tensor([PROMPT + [token.id for output in outputs for token in output.tokens]])
    before_norm = []
    main.model.norm.register_forward_hook(lambda _, given, __: before_norm.append(given[0]))
    main(tokens[:, :-1])

    def drafts_after(known, count):
        """Each draft, with the head's output that gave it, is the head's next input."""
        hidden, following = before_norm[0][:, : known - 1], tokens[:, 1:known]
        for _ in range(count):
            embedded = head.token_layernorm(main.model.embed_tokens(following))
            joined = head.input_proj(torch.cat([head.hidden_layernorm(hidden), embedded], -1))
            rotation = main.model.rotary_emb(joined, torch.arange(joined.shape[1])[None])
            last = head.final_layernorm(head(joined, position_embeddings=rotation))[:, -1:]
            hidden = torch.cat([hidden, last], 1)
            following = torch.cat([following, main.lm_head(last).argmax(-1)], 1)
        return following[0, known - 1 :].tolist()

    known = len(PROMPT)
    for output in outputs:
        assert output.drafts == drafts_after(known, len(output.drafts))
        known += len(output.tokens)
    assert sum(len(output.drafts) == 4 for output in outputs) >= 10

"""The name and shape of every weight that an architecture needs."""

from pdserve_runtime.checkpoint.architecture import Architecture

Shapes = dict[str, tuple[int, ...]]

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
MTP_PREFIX = "model.mtp_layers.0"  # the name that MiMo's checkpoints use


def main_shapes(model: Architecture) -> Shapes:
    embedding = (model.vocab_size, model.hidden_size)
    shapes: Shapes = {EMBEDDING: embedding, "model.norm.weight": (model.hidden_size,)}
    if not model.tie_word_embeddings:
        shapes[HEAD] = embedding
    for index in range(model.num_hidden_layers):
        shapes |= _layer_shapes(model, f"model.layers.{index}")
    return shapes


def mtp_shapes(model: Architecture) -> Shapes:
    shapes = _layer_shapes(model, MTP_PREFIX)
    shapes[f"{MTP_PREFIX}.input_proj.weight"] = (model.hidden_size, 2 * model.hidden_size)
    for norm in ("token_layernorm", "hidden_layernorm", "final_layernorm"):
        shapes[f"{MTP_PREFIX}.{norm}.weight"] = (model.hidden_size,)
    return shapes


def _layer_shapes(model: Architecture, prefix: str) -> Shapes:
    hidden, inner = model.hidden_size, model.intermediate_size
    query = model.num_attention_heads * model.head_dim
    key = model.num_key_value_heads * model.head_dim
    shapes: Shapes = {
        f"{prefix}.input_layernorm.weight": (hidden,),
        f"{prefix}.post_attention_layernorm.weight": (hidden,),
    }
    for name, outputs, inputs, biased in (
        ("self_attn.q_proj", query, hidden, model.qkv_bias),
        ("self_attn.k_proj", key, hidden, model.qkv_bias),
        ("self_attn.v_proj", key, hidden, model.qkv_bias),
        ("self_attn.o_proj", hidden, query, model.output_bias),
        ("mlp.gate_proj", inner, hidden, model.mlp_bias),
        ("mlp.up_proj", inner, hidden, model.mlp_bias),
        ("mlp.down_proj", hidden, inner, model.mlp_bias),
    ):
        shapes[f"{prefix}.{name}.weight"] = (outputs, inputs)
        if biased:
            shapes[f"{prefix}.{name}.bias"] = (outputs,)
    if model.qk_norm:
        for norm in ("q_norm", "k_norm"):
            shapes[f"{prefix}.self_attn.{norm}.weight"] = (model.head_dim,)
    return shapes

"""Reads what the engine needs from config.json, and refuses a model that it would get wrong."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from pdserve_runtime.checkpoint.files import invalid, read_json, unsupported
from pdserve_runtime.errors import FatalError

Size = Annotated[int, msgspec.Meta(ge=1)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


@dataclass(frozen=True)
class Family:
    """How an architecture differs from Llama, and what transformers assumes for it."""

    model_types: tuple[str, ...]
    attention_bias_key: str = ""  # the switch in config.json, if the family has one
    mlp_bias_key: str = ""
    qkv_bias: bool = False
    qk_norm: bool = False
    interleaved_rope: bool = False
    defaults: tuple[tuple[str, Any], ...] = ()


FAMILIES = {
    "LlamaForCausalLM": Family(("llama",), "attention_bias", "mlp_bias"),
    "Qwen2ForCausalLM": Family(("qwen2",), qkv_bias=True),
    "MiMoForCausalLM": Family(("mimo", "qwen2"), qkv_bias=True),
    "Qwen3ForCausalLM": Family(
        ("qwen3",), "attention_bias", qk_norm=True, defaults=(("head_dim", 128),)
    ),
    "Ernie4_5ForCausalLM": Family(
        ("ernie4_5",),
        "use_bias",
        "use_bias",
        interleaved_rope=True,
        defaults=(
            ("head_dim", 128),
            ("num_key_value_heads", 2),
            ("rms_norm_eps", 1e-5),
            ("rope_theta", 500_000),
            ("tie_word_embeddings", True),
        ),
    ),
}

# Options that change the arithmetic or the files to read, with the values that we implement.
_ONLY: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (None,),
    "use_sliding_window": (False,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "dual_chunk_attention_config": (None,),
    "attn_logit_softcapping": (None,),
    "final_logit_softcapping": (None,),
    "is_causal": (True,),
    "attention_chunk_size": (None,),
    "per_layer_config": (None, {}),
    "configuration_files": (None,),
    "transformers_weights": (None,),
}


class Rope(msgspec.Struct, frozen=True):
    rope_theta: Positive
    rope_type: Literal["default", "llama3"] = "default"
    factor: Positive = 1
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    original_max_position_embeddings: Size = 8192


class Architecture(msgspec.Struct, frozen=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size
    rope: Rope
    interleaved_rope: bool
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    given = read_json(path)
    family = _family(given)
    config = {k: v for k, v in (dict(family.defaults) | given).items() if v is not None}
    try:
        rope = _rope(config)
        _refuse_unimplemented(path, config, rope, family)
        return _convert(config, family, rope)
    except KeyError as error:
        raise invalid(path, f"{error} is missing") from error
    except (msgspec.ValidationError, TypeError, ValueError, ZeroDivisionError) as error:
        raise invalid(path, error) from error


def _family(config: dict[str, Any]) -> Family:
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else None
    if name is None or name not in FAMILIES:
        raise FatalError(
            "UnsupportedModel",
            f"architecture {name or '(none in config.json)'} is not supported; "
            f"the builtin engine runs {', '.join(FAMILIES)}",
        )
    return FAMILIES[name]


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling, and 5 writes rope_parameters."""
    given = dict(config.get("rope_scaling") or config.get("rope_parameters") or {})
    defaults = {
        "rope_theta": config.get("rope_theta", 10_000),
        "rope_type": given.get("type", "default"),
    }
    rope = defaults | given
    if rope["rope_type"] == "llama3":
        key = "original_max_position_embeddings"
        rope[key] = config.get(key, given.get(key, config["max_position_embeddings"]))
    return rope


def _refuse_unimplemented(
    path: Path, config: dict[str, Any], rope: dict[str, Any], family: Family
) -> None:
    config = config | rope
    allowed = _ONLY | {"rope_type": ("default", "llama3")}
    # Qwen writes a window size even when use_sliding_window is false.
    ignores_window = family.qkv_bias or family.qk_norm
    if (
        not ignores_window
        and config.get("sliding_window", math.inf) < config["max_position_embeddings"]
    ):
        allowed["sliding_window"] = (None,)
    found = [
        (key, config[key])
        for key in allowed
        if config.get(key, allowed[key][0]) not in allowed[key]
    ]
    found += [("layer_types", t) for t in config.get("layer_types", []) if t != "full_attention"]
    found += [("rope_parameters", {k: v}) for k, v in rope.items() if isinstance(v, dict)]
    if found:
        raise unsupported(path, *found[0])
    # transformers picks its code by model_type, whatever `architectures` says.
    if config.get("model_type", family.model_types[0]) not in family.model_types:
        raise FatalError(
            "UnsupportedModel",
            f"{path} sets model_type to {config['model_type']}, "
            f"but that of {config['architectures'][0]} is {family.model_types[0]}",
        )


def _convert(config: dict[str, Any], family: Family, rope: dict[str, Any]) -> Architecture:
    heads = config["num_attention_heads"]
    attention_bias = config.get(family.attention_bias_key, False)
    defaults = {"num_key_value_heads": heads, "head_dim": config["hidden_size"] // heads}
    derived = {
        "rope": rope,
        "interleaved_rope": family.interleaved_rope,
        "qk_norm": family.qk_norm,
        "qkv_bias": family.qkv_bias or attention_bias,
        "output_bias": attention_bias,
        "mlp_bias": config.get(family.mlp_bias_key, False),
    }
    architecture = msgspec.convert(defaults | config | derived, Architecture)
    if heads % architecture.num_key_value_heads or architecture.head_dim % 4:
        raise ValueError("num_key_value_heads must divide num_attention_heads, and 4 head_dim")
    if architecture.rope.high_freq_factor <= architecture.rope.low_freq_factor:
        raise ValueError("high_freq_factor must be above low_freq_factor")
    return architecture

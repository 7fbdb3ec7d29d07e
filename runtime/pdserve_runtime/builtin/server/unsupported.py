"""Refuses the request fields that ask for something that this server does not do.

The tables cover the fields of OpenAI, vLLM, SGLang and llama.cpp. Gateways add fields of their own,
so a field that none of these has is ignored, unless its name shows that it asks for something.
"""

import difflib
import re
from collections.abc import Collection, Mapping

from pdserve_runtime.web.bodies import Json
from pdserve_runtime.web.errors import HttpError

MAX_UNKNOWN_FIELDS = 64  # each is compared with every known name
_SHORT_NAME = 5  # many labels are one letter from a name this short, as `tags` is from `task`

# A feature that we lack, and for each field that asks for it, the values that ask for nothing.
Lacking = Mapping[str, Mapping[str, tuple[object, ...]]]

OFF: tuple[object, ...] = (False, "", [], {})  # 0 too, which equals False


def off(names: str) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(names.split(), OFF)


LACKING: Lacking = {
    "tools": off("tools functions parse_tool_calls")
    | dict.fromkeys(["tool_choice", "function_call"], (*OFF, "none", "auto"))
    | {"web_search_options": ()},
    "JSON mode and JSON schema": {"response_format": (*OFF, {"type": "text"})}
    | dict.fromkeys(["json_schema", "guided_json"], ("",)),  # an empty schema asks for any JSON
    "structured outputs": off(
        "structured_outputs structural_tag guided_regex guided_choice guided_grammar regex ebnf "
        "grammar grammar_triggers"
    ),
    "images, audio and video": off(
        "audio images image_data audio_data video_data multimodal_data multi_modal_data"
    )
    | {"modalities": (*OFF, ["text"])},
    "echo": off("echo"),
    "insertion": off("suffix input_prefix input_suffix input_extra"),
    "best_of": {"best_of": (0, 1)},
    "beam search": off("use_beam_search early_stopping")
    | {"num_beams": (1,), "length_penalty": (1,)},
    "continuing a message": off("continue_final_message"),
    "templates sent with a request": off("chat_template generation_prompt chat_parser task"),
    "other forms of prompt": off("prompt_embeds input_embeds input_ids system system_prompt"),
    "sessions": off("session_params previous_response_id"),
    "truncating a prompt": off("truncate_prompt_tokens n_keep n_discard")
    | {"truncation": ("disabled",)},
    "adapters": off("lora lora_path lora_request"),
    "custom code": off(
        "logits_processors custom_logit_processor custom_params vllm_xargs ec_transfer_params"
    ),
    "watermarks": off("watermark watermarking"),
    "moderation": {"moderation": ()},
    "setting the verbosity": {"verbosity": ("medium",)},
    "limiting or hiding reasoning": off("thinking_forced_open")
    | dict.fromkeys(["reasoning", "thinking"], ("", {}))  # false asks a model not to think
    | dict.fromkeys(["thinking_token_budget", "thinking_budget_tokens", "reasoning_budget"], (-1,))
    | {"include_reasoning": (True,), "reasoning_format": ("none", "auto")},
    "this way of sampling": off(
        "mirostat dry_multiplier xtc_probability dynatemp_range no_repeat_ngram_size bad_words "
        "samplers"
    )
    | dict.fromkeys(["typical_p", "typ_p", "tfs_z", "repeat_penalty"], (1,))
    | {"top_n_sigma": (-1, 0), "adaptive_target": (-1,)}
    | {"min_keep": (0, 1), "repeat_last_n": (-1,), "top_a": (0,)},
    "this way of ending an answer": off("stop_regex repetition_detection n_indent")
    | {"t_max_predict_ms": (-1, 0)},
    "this name for max_tokens": {"max_new_tokens": (), "max_output_tokens": ()},
    "this name for n": {"n_cmpl": (1,)},
    "this name for cache_salt": off("extra_key"),
    "turning the prefix cache off; send a new cache_salt": {"cache_prompt": (True,)},
    "prompt logprobs": {"prompt_logprobs": ()},  # even 0 asks for the logprob of each prompt token
    "this kind of logprobs": off(
        "n_probs post_sampling_probs logprob_token_ids sampling_logprobs_mode"
    ),
    "this part of an answer": off(
        "return_hidden_states return_routed_experts return_cached_tokens_details "
        "return_spec_tokens_details return_prompt_token_ids return_prompt_text return_meta_info "
        "return_input_ids_in_sglext return_output_ids_in_sglext return_sampling_mask "
        "return_flat_raw_output_top_logprobs return_token_offsets return_tokens return_progress "
        "timings_per_token response_fields verbose"
    ),
}

_NO_EFFECT = (
    # Labels, and what a client library means for itself.
    "user safety_identifier metadata store request_id rid session_id custom_labels timeout",
    "max_retries",
    # Hints on where, when and how fast to compute an answer.
    "service_tier priority prediction prompt_cache_key prompt_cache_options stream_interval",
    "prompt_cache_retention id_slot n_cache_reuse backend_sampling t_max_prompt_ms",
    "speculative speculative.n_min speculative.n_max speculative.p_min",
    "bootstrap_host bootstrap_port bootstrap_room data_parallel_rank routed_dp_rank",
    "disagg_prefill_dp_rank disagg_local_prefill",
    # Settings of a feature that stays off unless a field in LACKING turns it on.
    "parallel_tool_calls guided_decoding_backend guided_whitespace_pattern grammar_lazy",
    "truncation_side mirostat_tau mirostat_eta dynatemp_exponent xtc_threshold adaptive_decay",
    "dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers",
    "mm_processor_kwargs media_io_kwargs images_config video_config use_audio_in_video",
    "max_dynamic_patch min_dynamic_patch return_mm_kwargs return_flat_raw_top_logprobs_b64",
    "routed_experts_start_len routed_experts_prompt_start",
    # Defaults that routers fill in, and that do nothing here or on a server set up like this.
    "separate_reasoning stream_reasoning spaces_between_special_tokens",
)
NO_EFFECT = frozenset(" ".join(_NO_EFFECT).split())

# The words of which the names of generation settings are made.
_ASKS = re.compile(
    r"penal|sampl(e$|er|ing)|logit|logprob|tokens|token_id|temperature|grammar|schema|regex|guided"
    r"|structured|reasoning|think|chat_template|truncat|watermark|repetit|streaming|extra_body"
    r"|guidance|cutoff|smoothing|healing|ngram|words_ids|constraints|dola_|forced_"
    r"|(^|_)(temp|stop|eos|seed|beams?|tools?|lora|adapter|repeat|format|length|usage|images?)(_|$)"
    r"|(^|_)(bos|bias|typical|tfs|pen|videos?)(_|$)"
    r"|^(top|min|max|n|num|return|include|skip|ignore)_"
    # Other APIs put their settings, or more of the prompt, under these names.
    r"|^(options|parameters|generation_config|model_kwargs|instructions|negative_prompt)$"
)


def lacking(field: str, feature: str) -> HttpError:
    return _refusal(field, f"this server does not support {feature}")


def refuse_lacking(given: Json, features: Lacking, path: str = "") -> None:
    for feature, fields in features.items():
        for field in sorted(fields.keys() & given.keys()):
            if given[field] not in (None, *fields[field]):
                raise lacking(path + field, feature)


def refuse_unread(given: Json, read: Collection[str], features: Lacking, path: str = "") -> None:
    """Checks the fields that are not in `read`. `path` says where `given` is in the body."""
    unread = {name: value for name, value in given.items() if name not in read}
    refuse_lacking(unread, features, path)
    if unread.keys() <= NO_EFFECT:
        return
    known = [*read, *(field for fields in features.values() for field in fields)]
    unknown = [name for name in unread if name not in NO_EFFECT and name not in known]
    if len(unknown) > MAX_UNKNOWN_FIELDS:
        raise _refusal(path + unknown[0][:64], f"one of over {MAX_UNKNOWN_FIELDS} unknown fields")
    guessable = [name for name in known if name in read or len(name) > _SHORT_NAME]
    for name in unknown:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", name[:64]).lower()
        alike = [other for other in guessable if abs(len(other) - len(words)) <= 1]
        if meant := difflib.get_close_matches(words, alike, 1, cutoff=0.75):
            raise _refusal(path + name[:64], f"no such field; did you mean {meant[0]}?")
        if _ASKS.search(words):
            raise lacking(path + name[:64], "this setting")


def _refusal(path: str, problem: str) -> HttpError:
    field = re.split(r"[.\[]", path)[0]
    return HttpError(400, f"{path}: {problem}", param=field, code="unsupported")

"""A model's generation_config.json: each setting is a default, or stops the model's start."""

import json
import shutil

import pytest

from pdserve_runtime.builtin.server.defaults import LACKING_SETTINGS, ModelDefaults
from pdserve_runtime.builtin.server.requests import ChatRequest, CompletionRequest
from pdserve_runtime.errors import FatalError
from tests.support.checkpoints import write_checkpoint
from tests.unit.runtime.builtin.test_requests import job_of, refusal, rules_of, serve

SAMPLING = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}


@pytest.fixture
def configured(tiny_model, tmp_path):
    def start(**settings):
        folder = shutil.copytree(tiny_model, tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return serve(folder)

    return start


def sampling(rules):
    return {name: getattr(rules, name) for name in SAMPLING}


@pytest.mark.parametrize("kind", [ChatRequest, CompletionRequest])
def test_the_models_values_hold_where_a_request_sets_none(configured, kind):
    served = configured(**SAMPLING, do_sample=True, pad_token_id=0, num_beams=1, top_h=None)
    assert sampling(rules_of(served, kind, top_p=None)) == SAMPLING
    neutral = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    for name, value in neutral.items():
        assert sampling(rules_of(served, kind, **{name: value})) == SAMPLING | {name: value}
    assert sampling(rules_of(configured(), kind)) == neutral
    assert rules_of(served, kind, repeat_penalty=1).repetition_penalty == 1


def test_a_model_that_does_not_sample_is_greedy_until_a_request_says_otherwise(configured):
    served = configured(do_sample=False, temperature=0.6)
    asked = [{}, {"temperature": 0.8}, {"do_sample": True}, {"do_sample": False, "temperature": 1}]
    assert [rules_of(served, **fields).temperature for fields in asked] == [0, 0.8, 0.6, 0]


def test_config_json_counts_only_without_a_generation_config(tmp_path):
    folder = write_checkpoint(tmp_path, temperature=0.5)
    assert rules_of(serve(folder)).temperature == 0.5
    (folder / "generation_config.json").write_text("{}")
    assert rules_of(serve(folder)).temperature == 1


@pytest.mark.parametrize(
    ("settings", "kind", "fields", "lengths"),
    [
        ({"max_new_tokens": 40}, ChatRequest, {}, (0, 40)),
        ({"max_new_tokens": 40}, ChatRequest, {"max_tokens": 50}, (0, 50)),
        ({"max_new_tokens": 40}, ChatRequest, {"min_tokens": 50}, (50, 50)),
        ({"max_new_tokens": 40}, CompletionRequest, {}, (0, 16)),
        ({"max_new_tokens": 4000, "max_length": 20}, ChatRequest, {}, (0, 488)),
        ({"min_new_tokens": 9}, CompletionRequest, {}, (9, 16)),
        ({"min_new_tokens": 9}, CompletionRequest, {"max_tokens": 1}, (1, 1)),
        ({"min_new_tokens": 9}, CompletionRequest, {"min_tokens": 0}, (0, 16)),
        ({"min_length": 9}, CompletionRequest, {}, (4, 16)),
    ],
)
def test_the_models_lengths_give_way_to_the_requests(configured, settings, kind, fields, lengths):
    rules = rules_of(configured(**settings), kind, **fields)
    assert (rules.min_tokens, rules.max_tokens) == lengths


def test_stop_strings_are_the_default_for_stop(configured):
    served = configured(stop_strings=["a", "b"])
    assert [job_of(served, stop=stop).stops for stop in (None, "c", [])] == [["a", "b"], ["c"], []]


def test_a_request_cannot_allow_only_suppressed_tokens(configured):
    served = configured(suppress_tokens=[1], begin_suppress_tokens=[2])
    assert refusal(served, allowed_token_ids=[1, 2])["param"] == "allowed_token_ids"


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("num_beams", 4, "UnsupportedModel"),
        ("no_repeat_ngram_size", 3, "UnsupportedModel"),
        ("bad_words_ids", [[1, 2]], "UnsupportedModel"),
        ("forced_bos_token_id", 0, "UnsupportedModel"),
        ("typical_p", 0.9, "UnsupportedModel"),
        ("temperature", -1, "InvalidCheckpoint"),
        ("temperature", float("nan"), "InvalidCheckpoint"),
        ("top_p", "0.9", "InvalidCheckpoint"),
        ("top_k", 0.5, "InvalidCheckpoint"),
        ("do_sample", "false", "InvalidCheckpoint"),
        ("repetition_penalty", 0, "InvalidCheckpoint"),
        ("max_new_tokens", 0, "InvalidCheckpoint"),
        ("suppress_tokens", [258], "InvalidCheckpoint"),
        ("begin_suppress_tokens", list(range(258)), "InvalidCheckpoint"),
    ],
)
def test_a_setting_that_we_cannot_honour_is_refused_by_name(configured, name, value, reason):
    with pytest.raises(FatalError, match=rf"generation_config\.json.*{name}") as caught:
        configured(**{name: value})
    assert str(caught.value).startswith(reason)


# These change the speed, what `generate` returns, or a search that LACKING_SETTINGS rules out.
NO_OTHER_TOKENS = """
    use_mtp use_cache cache_implementation cache_config max_cache_len compile_config disable_compile
    continuous_batching_config low_memory prefill_chunk_size speculation_type
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens assistant_early_exit assistant_lookbehind target_lookbehind
    assistant_ensemble_weight num_return_sequences output_attentions output_hidden_states
    output_scores output_logits return_dict_in_generate renormalize_logits remove_invalid_values
    early_stopping length_penalty diversity_penalty num_beam_groups max_length pad_token_id
    bos_token_id decoder_start_token_id transformers_version max_matching_ngram_size
    _from_model_config
"""


def test_every_setting_of_transformers_has_its_place():
    from transformers import GenerationConfig

    read = {"eos_token_id", *ModelDefaults.__struct_fields__}
    assert not vars(GenerationConfig()).keys() - {
        *read,
        *LACKING_SETTINGS,
        *NO_OTHER_TOKENS.split(),
    }

"""Builds the tokenizer that transformers builds from the same folder, or refuses by name."""

from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer, models

from pdserve_runtime.checkpoint.added_tokens import Token, read_added_tokens
from pdserve_runtime.checkpoint.files import checked, invalid, read_json, read_text, unsupported
from pdserve_runtime.checkpoint.tokenizer_classes import Settings, choose_class

_CLEAN_UP = "clean_up_tokenization_spaces"


class _Stored(msgspec.Struct):
    added_tokens: list[Token] = []


def read_tokenizer(folder: Path) -> tuple[Tokenizer, dict[str, str]]:
    """Returns the tokenizer, and the text of each special token by its name."""
    path, config_path = folder / "tokenizer.json", folder / "tokenizer_config.json"
    text = read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
        stored = msgspec.json.decode(text, type=_Stored).added_tokens
    except Exception as error:  # the library raises nothing narrower
        raise invalid(path, error) from error
    config = read_json(config_path, optional=True)
    settings = checked(config_path, config, Settings)
    _refuse_unimplemented(config_path, config, tokenizer)

    kind = choose_class(folder, settings, byte_level='"ByteLevel"' in text)
    padding = {"pad_token": tokenizer.padding["pad_token"]} if tokenizer.padding else {}
    if kind.set_rules:
        tokenizer = _without_rules(path, tokenizer)
        kind.set_rules(tokenizer, settings)
    elif dropout := getattr(tokenizer.model, "dropout", None):
        raise unsupported(path, "dropout", dropout)  # two pods would split a prompt differently
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = bool(settings.split_special_tokens)

    added = read_added_tokens(folder, config, stored, padding | kind.default_tokens)
    added.add_to(tokenizer, reset_special=kind.resets_special_tokens)
    return tokenizer, {name: token.content for name, token in added.named.items()}


def _refuse_unimplemented(path: Path, config: dict[str, Any], tokenizer: Tokenizer) -> None:
    lacking = ["fast_tokenizer_files", "sanitize_control_tokens"]
    # Clean-up removes spaces that a stream has already sent. For BPE, transformers skips it too.
    forced = config.get(f"{_CLEAN_UP}_for_bpe_even_though_it_will_corrupt_output")
    if forced or not isinstance(tokenizer.model, models.BPE):
        lacking.append(_CLEAN_UP)
    for key in lacking:
        if config.get(key):
            raise unsupported(path, key, config[key])


def _without_rules(path: Path, stored: Tokenizer) -> Tokenizer:
    model = stored.model
    if not isinstance(model, models.BPE):
        raise invalid(path, f"its model is {type(model).__name__}, but tokenizer_class needs BPE")
    if model.continuing_subword_prefix:
        raise unsupported(path, "continuing_subword_prefix", model.continuing_subword_prefix)
    model.dropout = model.unk_token = model.end_of_word_suffix = None
    model.byte_fallback = model.ignore_merges = False
    tokenizer = Tokenizer(model)
    tokenizer.post_processor = stored.post_processor
    return tokenizer

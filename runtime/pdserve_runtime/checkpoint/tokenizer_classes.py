"""What each tokenizer class of transformers makes of tokenizer.json.

A model's own class keeps only the vocabulary, the merges and the tokens put around a prompt. It
has its own rules for cleaning, splitting and joining text, whatever the file says.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from pdserve_runtime.checkpoint.files import checked, read_json
from pdserve_runtime.errors import FatalError

_SPACE_MARK = "\u2581"
_END_OF_TEXT = "<|endoftext|>"
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",  # the ending of an English contraction
    r"[^\r\n\p{L}\p{N}]?\p{L}+",  # letters, with the one sign or space before them
    r"\p{N}",  # a single digit
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",  # signs, with the line breaks after them
    r"\s*[\r\n]+",  # blank lines
    r"\s+(?!\S)",  # spaces, except the one that goes with the next word
    r"\s+",
)


class Settings(msgspec.Struct):
    """The keys of tokenizer_config.json that choose and tune the class."""

    tokenizer_class: str | None = None
    auto_map: dict[str, Any] | list[Any] | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    split_special_tokens: bool | None = None


@dataclass(frozen=True)
class TokenizerClass:
    set_rules: Callable[[Tokenizer, Settings], None] | None = None  # None keeps the file's
    default_tokens: dict[str, str | None] = field(default_factory=dict)
    resets_special_tokens: bool = False  # so that none strips the spaces beside it


def _gpt2(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.add_prefix_space)
    )
    tokenizer.decoder = decoders.ByteLevel()


def _qwen2(tokenizer: Tokenizer, settings: Settings) -> None:
    words = pre_tokenizers.Split(Regex("|".join(_QWEN_WORDS)), "isolated")
    spelling = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.add_prefix_space), use_regex=False
    )
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, spelling])
    tokenizer.decoder = decoders.ByteLevel()


def _llama(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.model.byte_fallback = True
    joining = [decoders.Replace(_SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()]
    leading_space = "never"
    if settings.add_prefix_space is not False:
        leading_space = "always" if settings.legacy else "first"
        joining.append(decoders.Strip(" ", left=1))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE_MARK, leading_space, split=False)
    tokenizer.decoder = decoders.Sequence(joining)


_PLAIN = TokenizerClass()
_CLASSES = {
    "PreTrainedTokenizer": _PLAIN,
    "TokenizersBackend": _PLAIN,
    "BloomTokenizer": _PLAIN,
    "GPT2Tokenizer": TokenizerClass(
        _gpt2,
        dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT) | {"pad_token": None},
    ),
    "LlamaTokenizer": TokenizerClass(
        _llama, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    ),
    "Qwen2Tokenizer": TokenizerClass(
        _qwen2,
        dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
        resets_special_tokens=True,
    ),
}


class _Config(msgspec.Struct):
    model_type: str | None = None
    tokenizer_class: str | None = None


def choose_class(folder: Path, settings: Settings, *, byte_level: bool) -> TokenizerClass:
    """Chooses as AutoTokenizer does, which overrules the names that models often get wrong."""
    config = checked(folder / "config.json", read_json(folder / "config.json"), _Config)
    usual = "Qwen2Tokenizer" if config.model_type in ("qwen2", "qwen3") else "TokenizersBackend"
    named = settings.tokenizer_class or config.tokenizer_class or usual
    name = named.removesuffix("Fast")
    code = settings.auto_map
    if (code.get("AutoTokenizer") if isinstance(code, dict) else code) is None:
        if config.model_type in ("qwen2", "ernie4_5"):
            name = usual
        elif name == "LlamaTokenizer" and byte_level:
            name = "TokenizersBackend"
    if name not in _CLASSES:
        raise FatalError(
            "UnsupportedModel",
            f"{folder}: the tokenizer class {named} is not supported; if tokenizer.json "
            "says all, set tokenizer_class in tokenizer_config.json to PreTrainedTokenizerFast",
        )
    return _CLASSES[name]

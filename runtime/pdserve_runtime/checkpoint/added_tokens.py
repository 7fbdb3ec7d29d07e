"""Gathers added and special tokens from the four files that can hold them, as transformers does."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer

from pdserve_runtime.checkpoint.files import checked, invalid, read_json

# Special tokens that have no id yet get one in this order.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


class Token(msgspec.Struct, frozen=True):
    content: str
    id: int = 0
    single_word: bool | None = None
    lstrip: bool | None = None
    rstrip: bool | None = None
    normalized: bool | None = None
    special: bool | None = None


@dataclass(frozen=True)
class AddedTokens:
    numbered: list[Token]  # in the order of their ids
    named: dict[str, Token]  # such as eos_token; chat templates read these
    extra: list[Token]

    def add_to(self, tokenizer: Tokenizer, *, reset_special: bool) -> None:
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        known |= {token.content for token in self.numbered}
        special = dict.fromkeys([*self.named.values(), *self.extra])
        named = {token.content for token in self.named.values()}
        added = []
        for token in self.numbered + [token for token in special if token.content not in known]:
            given = msgspec.structs.asdict(token).items()
            added.append(AddedToken(**{k: v for k, v in given if v is not None and k != "id"}))
            if token.content in named:
                added[-1].special = True
        if reset_special:
            added += [AddedToken(token.content, special=True) for token in special]
        tokenizer.add_tokens(added)


class _Lists(msgspec.Struct):
    added_tokens_decoder: dict[int, Token] | None = None
    additional_special_tokens: list[str | Token] | None = None
    extra_special_tokens: list[str | Token] | dict[str, str | Token] | None = None
    model_specific_special_tokens: dict[str, str | Token] | None = None


def read_added_tokens(
    folder: Path, settings: dict[str, Any], stored: list[Token], defaults: dict[str, str | None]
) -> AddedTokens:
    """`settings` is tokenizer_config.json, and `stored` is the list in tokenizer.json."""
    path = folder / "tokenizer_config.json"
    lists, named = checked(path, settings, _Lists), _named_tokens(path, settings)
    extra, additional = lists.extra_special_tokens, lists.additional_special_tokens
    if not extra and "additional_special_tokens" in settings:
        extra, additional = additional or [], None
    elif "extra_special_tokens" in settings:
        extra = [] if extra is None else extra  # even a null hides the older file's list
    # `own` holds the names that are particular to this model. They come last, and win.
    own: dict[str, str | Token] = {
        k: v for k, v in named.items() if k not in _ROLES and isinstance(v, str)
    }
    named = {k: v for k, v in named.items() if k not in own}
    if isinstance(extra, dict):
        own, extra = own | extra, None
    own = own or lists.model_specific_special_tokens or {}

    # The other three files add tokens only where tokenizer_config.json numbers no tokens itself.
    numbered = lists.added_tokens_decoder
    if numbered is None:
        path = folder / "special_tokens_map.json"
        content = read_json(path, optional=True)
        older = checked(path, content, _Lists)
        renamed = {k: v and _special(v) for k, v in _named_tokens(path, content).items()}
        plain = {k: v for k, v in named.items() if isinstance(v, str)} | renamed
        named |= renamed
        if isinstance(older.extra_special_tokens, dict):
            own, extra = own | older.extra_special_tokens, None
        elif older.extra_special_tokens is not None:
            extra = (extra or []) + [_special(token) for token in older.extra_special_tokens]
        special = [plain.get(role) for role in _ROLES] + list(extra or [])
        numbered = _read_numbers(folder, {_token(token).content for token in special if token})
        numbered |= {token.id: token for token in stored}
        additional = older.additional_special_tokens or additional
    if extra is None:
        extra = additional

    named = {name: token for name, token in named.items() if name in _ROLES or token is not None}
    in_order = dict.fromkeys(_ROLES) | defaults | named | own
    return AddedTokens(
        numbered=[numbered[number] for number in sorted(numbered)],
        named={name: _token(token) for name, token in in_order.items() if token is not None},
        extra=[_token(token) for token in extra or []],
    )


def _named_tokens(path: Path, content: dict[str, Any]) -> dict[str, str | Token | None]:
    found: dict[str, str | Token | None] = {}
    for name, value in content.items():
        if name.endswith("_token") and isinstance(value, dict):
            found[name] = checked(path, {name: value}, dict[str, Token])[name]
        elif name.endswith("_token") and (isinstance(value, str) or value is None):
            found[name] = value
        elif name in _ROLES:
            raise invalid(path, f"{name} is {value}, not a token's text")
    return found


def _read_numbers(folder: Path, special: set[str]) -> dict[int, Token]:
    path = folder / "added_tokens.json"
    numbers = checked(path, read_json(path, optional=True), dict[str, int])
    return {
        number: Token(text, special=text in special, normalized=text not in special)
        for text, number in numbers.items()
    }


def _token(given: str | Token) -> Token:
    return _special(given) if isinstance(given, str) else given


def _special(given: str | Token) -> Token:
    token = Token(given) if isinstance(given, str) else given
    return msgspec.structs.replace(token, special=True)

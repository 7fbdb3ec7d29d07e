"""Guesses, from the text alone, which prompts a pod still has in its cache."""

import hmac
from collections import OrderedDict
from collections.abc import Iterator
from itertools import accumulate, islice, takewhile
from typing import Any

import msgspec
import xxhash

from pdserve_runtime.web.errors import HttpError

SALT_FIELD = "cache_salt"  # pods share cached prompts only between requests of equal salt

_CHUNK_BYTES = 128
_LONGEST_CHUNKS = 4096
_REMEMBERED_CHUNKS = 1 << 15
_CHARS_PER_TOKEN = 4


def has_chars(body: dict[str, Any], least: int) -> bool:
    """Whether the prompt has `least` characters. A token id counts as four."""

    def lengths(value: object) -> Iterator[int]:
        if isinstance(value, list):
            for item in value:
                yield from lengths(item)
        elif isinstance(value, dict):
            yield from lengths(value.get("content", value.get("text")))
        else:
            yield len(value) if isinstance(value, str) else _CHARS_PER_TOKEN * (value is not None)

    # The count stops early, or a million token ids would stall every stream.
    totals = accumulate(islice(lengths(_prompt(body)), least + 1024), initial=0)
    return any(total >= least for total in totals)


def salt_for_key(key_digest: bytes, body: dict[str, Any]) -> str:
    """A salt that only this key can get, or a client could time what another has asked."""
    own = body.get(SALT_FIELD)
    if not isinstance(own, str | None):
        raise HttpError(400, f"{SALT_FIELD} must be a string", param=SALT_FIELD)
    return hmac.digest(key_digest, (own or "").encode(), "sha256").hex()


def prefix_hashes(body: dict[str, Any]) -> list[int]:
    """Returns a hash for each whole chunk of the prompt, which covers all the text up to there."""
    text = msgspec.json.encode(_prompt(body))[: _CHUNK_BYTES * _LONGEST_CHUNKS]
    hashes = [xxhash.xxh3_64_intdigest(msgspec.json.encode(body.get(SALT_FIELD)))]
    for end in range(_CHUNK_BYTES, len(text) + 1, _CHUNK_BYTES):
        hashes.append(xxhash.xxh3_64_intdigest(text[end - _CHUNK_BYTES : end], seed=hashes[-1]))
    return hashes[1:]


def _prompt(body: dict[str, Any]) -> object:
    return body.get("messages") or body.get("prompt") or body.get("input")


class RecentPrefixes:
    def __init__(self) -> None:
        self._seen: OrderedDict[int, None] = OrderedDict()

    def share(self, hashes: list[int]) -> float:
        """The share of the prompt that this pod was sent before, from 0 to 1."""
        return len(list(takewhile(self._seen.__contains__, hashes))) / max(len(hashes), 1)

    def add(self, hashes: list[int]) -> None:
        for value in reversed(hashes):  # so that tails are forgotten first, as the engine does
            self._seen[value] = None
            self._seen.move_to_end(value)
        while len(self._seen) > _REMEMBERED_CHUNKS:
            self._seen.popitem(last=False)

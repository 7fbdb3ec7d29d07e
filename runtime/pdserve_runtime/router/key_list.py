"""Reads a list of API keys: one on each line, where a line may end in `# name`. No I/O."""

import hashlib
import re
import unicodedata
from collections.abc import Container
from typing import NamedTuple

from pdserve_runtime.process.redaction import HIDDEN

_NAME_LENGTH = 64
_LINE_END = re.compile(r"\r\n?|\n")  # splitlines() would also end a comment at a form feed
_COMMENT = re.compile(r"(?:^|\s)#")  # a # inside a word is part of a key
_INVISIBLE = ("Cc", "Cf")


class KeyList(NamedTuple):
    # Keys are held as digests, so that the time of a lookup reveals nothing of a key.
    names: dict[bytes, str]
    problems: list[str]  # one for each line that was refused; none quotes its line


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def read_key_list(content: bytes) -> KeyList:
    found = KeyList({}, [])
    text = content.decode("utf-8-sig", errors="surrogateescape")
    for number, line in enumerate(_LINE_END.split(text), start=1):
        before, *comment = _COMMENT.split(line, maxsplit=1)
        if words := before.split():
            digest = _digest_of(words[0])
            name = "".join(comment).strip()
            if problem := _problem(words, found.names.get(digest, name) != name):
                found.problems.append(f"line {number} {problem}")
            else:
                found.names[digest] = name
    labels = {digest: _label(name, found.names) for digest, name in found.names.items()}
    return found._replace(names=labels)


def _digest_of(word: str) -> bytes:
    return key_digest(word.encode(errors="surrogateescape"))


def _label(name: str, keys: Container[bytes]) -> str:
    """A name goes into logs and metrics, so a key that it mentions is hidden."""
    words = (HIDDEN if _digest_of(word) in keys else word for word in name.split())
    return " ".join(words)[:_NAME_LENGTH].encode(errors="replace").decode()


def _problem(words: list[str], has_another_name: bool) -> str | None:
    if any(unicodedata.category(letter) in _INVISIBLE for letter in "".join(words)):
        return "has an invisible character; save the keys as plain UTF-8 text"
    if len(words) > 1:
        return "has several words; write one key on each line, and a name after ` # `"
    if not any(map(str.isalnum, words[0])):
        return "has no letter or digit; begin a comment with #"
    return "repeats a key under another name" if has_another_name else None

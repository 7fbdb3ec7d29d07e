"""Tells two sets of bytes apart."""

import hashlib
from collections.abc import Iterable


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]

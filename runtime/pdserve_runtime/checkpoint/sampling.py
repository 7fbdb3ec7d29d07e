"""Tells weights apart without reading all of them."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

_WINDOWS = 16
_WINDOW_BYTES = 1024


def sample(path: Path, offset: int, nbytes: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        if nbytes <= _WINDOWS * _WINDOW_BYTES:
            return os.pread(file.fileno(), nbytes, offset)
        span = nbytes - _WINDOW_BYTES
        starts = (offset + span * index // (_WINDOWS - 1) for index in range(_WINDOWS))
        return b"".join(os.pread(file.fileno(), _WINDOW_BYTES, start) for start in starts)


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]

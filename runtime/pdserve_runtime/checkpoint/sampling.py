"""Tells weights apart without reading all of them."""

import os
from pathlib import Path

from pdserve_runtime.checkpoint.hashing import digest as digest

_WINDOWS = 16
_WINDOW_BYTES = 1024


def sample(path: Path, offset: int, nbytes: int) -> bytes:
    with path.open("rb", buffering=0) as file:
        if nbytes <= _WINDOWS * _WINDOW_BYTES:
            return os.pread(file.fileno(), nbytes, offset)
        span = nbytes - _WINDOW_BYTES
        starts = (offset + span * index // (_WINDOWS - 1) for index in range(_WINDOWS))
        return b"".join(os.pread(file.fileno(), _WINDOW_BYTES, start) for start in starts)

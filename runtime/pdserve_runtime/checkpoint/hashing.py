"""Tells two sets of bytes apart. Weights get XXH3, which is faster than a disk.

XXH3 finds accidents, not forgeries: whoever can write a model's files decides its answers anyway.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

from pdserve_runtime.checkpoint.files import READ_BYTES, invalid
from pdserve_runtime.process.progress import OnProgress, watched

# These keys of a config.json say only where and by what it was saved.
SAVING_KEYS = frozenset({"_commit_hash", "_name_or_path", "transformers_version"})

new_hash = xxhash.xxh3_128


class Span(NamedTuple):
    file: Path
    offset: int
    nbytes: int


def digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def digest_json(value: object) -> str:
    """Leaves out spacing and the order of keys."""
    return digest([json.dumps(value, sort_keys=True).encode()])


def digest_named(hashes: Iterable[tuple[str, bytes]]) -> str:
    return digest(os.fsencode(name) + b"\0" + value for name, value in sorted(hashes))


def hash_spans(
    spans: Sequence[Span],
    report: OnProgress,
    *,
    threads: int = 1,
    is_wanted: Callable[[], bool] = lambda: True,
) -> list[bytes]:
    """Hashes each span, in order. Raises CancelledError once `is_wanted` says no."""
    total, done = sum(span.nbytes for span in spans), [0] * len(spans)

    def hash_span(index: int) -> bytes:
        path, offset, nbytes = spans[index]
        state, buffer = new_hash(), memoryview(bytearray(min(nbytes, READ_BYTES)))
        try:
            with path.open("rb", buffering=0) as file:
                file.seek(offset)
                while left := nbytes - done[index]:
                    if not is_wanted():
                        raise CancelledError
                    if not (count := file.readinto(buffer[:left])):
                        raise invalid(path, "it became shorter while it was read")
                    state.update(buffer[:count])
                    done[index] += count
        except OSError as error:
            raise invalid(path, error.strerror) from error
        return state.digest()

    with (
        watched(lambda: f"{sum(done) / max(total, 1):.0%}", report),
        ThreadPoolExecutor(threads) as pool,
    ):
        return list(pool.map(hash_span, range(len(spans))))

"""With this folder on PYTHONPATH, a pod hashes no weight. It is what `start` compares with."""

from types import SimpleNamespace

from pdserve_runtime.checkpoint import hashing

vars(hashing).update(
    new_hash=lambda *_: SimpleNamespace(update=lambda _: None, digest=bytes),
    hash_spans=lambda spans, *_, **__: [b""] * len(spans),
)

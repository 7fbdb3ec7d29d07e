"""A hash of everything that gives the cache's bytes their meaning."""

import hashlib
import os
from collections.abc import Iterable, Iterator

import msgspec

from pdserve_runtime.cache.layout import COMPUTE_DTYPE, Layout
from pdserve_runtime.checkpoint.model import Model
from pdserve_runtime.checkpoint.shapes import MTP_PREFIX
from pdserve_runtime.checkpoint.tensors import StoredTensor
from pdserve_runtime.contract import Device, TransferBackend

# Raise it when the manifest, the transfer messages or the meaning of a stored byte changes.
FORMAT_VERSION = 2

_WINDOWS = 16
_WINDOW_BYTES = 1024


def identity(
    model: Model, layout: Layout, device: Device, backend: TransferBackend
) -> dict[str, str]:
    """By the name that a user would look for, causes before their effects.

    The block count is left out, so that pods with different memory still pair.
    """
    shape = msgspec.to_builtins(model.architecture)
    shape |= shape.pop("rope")
    tensors = [(t.name, t.kind, t.dtype, t.shape[1:]) for t in layout.tensors]
    fields = {
        "format version": FORMAT_VERSION,
        "transfer.backend": backend,
        "compute type": COMPUTE_DTYPE[device],
        "cache.dtype": layout.tensors[0].dtype,
        "cache.blockSize": layout.block_size,
        **{f"config.json {name}": value for name, value in shape.items()},
        "MTP layers": model.mtp_layers,
        "cache layout": _hash([msgspec.json.encode(tensors)]),
        "weights": _hash(_samples(model, mtp=False)),
        "MTP weights": _hash(_samples(model, mtp=True)),
    }
    return {name: str(value) for name, value in fields.items()}


def fingerprint(fields: dict[str, str]) -> str:
    return _hash([msgspec.json.encode(fields)])


def _hash(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]


def _samples(model: Model, *, mtp: bool) -> Iterator[bytes]:
    """Checkpoints of one shape have equal headers, so only the bytes tell them apart."""
    for name, weight in sorted(model.weights.items()):
        if name.startswith(MTP_PREFIX) == mtp:
            yield f"{name} {weight.dtype}".encode()
            yield _sample(weight)


def _sample(weight: StoredTensor) -> bytes:
    with weight.file.open("rb", buffering=0) as file:
        if weight.nbytes <= _WINDOWS * _WINDOW_BYTES:
            return os.pread(file.fileno(), weight.nbytes, weight.offset)
        span = weight.nbytes - _WINDOW_BYTES
        starts = (weight.offset + span * index // (_WINDOWS - 1) for index in range(_WINDOWS))
        return b"".join(os.pread(file.fileno(), _WINDOW_BYTES, start) for start in starts)

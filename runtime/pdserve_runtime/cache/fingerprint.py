"""A hash of everything that gives the cache's bytes their meaning."""

import hashlib
import os

import msgspec

from pdserve_runtime.cache.layout import COMPUTE_DTYPE, Layout
from pdserve_runtime.checkpoint.model import Model
from pdserve_runtime.checkpoint.tensors import StoredTensor
from pdserve_runtime.contract import Device

# Raise it when the manifest, the transfer messages or the meaning of a stored byte changes.
FORMAT_VERSION = 1

_WINDOWS = 16
_WINDOW_BYTES = 1024


def fingerprint(model: Model, layout: Layout, device: Device) -> str:
    """The block count is left out, so that pods with different memory still pair."""
    tensors = [(t.name, t.kind, t.dtype, t.shape[1:]) for t in layout.tensors]
    settings = (FORMAT_VERSION, COMPUTE_DTYPE[device], model.architecture, tensors)
    digest = hashlib.sha256(msgspec.json.encode(settings))
    # Checkpoints of one shape have equal headers, so only the bytes tell them apart.
    for name, weight in sorted(model.weights.items()):
        digest.update(f"{name} {weight.dtype}".encode())
        digest.update(_sample(weight))
    return digest.hexdigest()[:32]


def _sample(weight: StoredTensor) -> bytes:
    with weight.file.open("rb", buffering=0) as file:
        if weight.nbytes <= _WINDOWS * _WINDOW_BYTES:
            return os.pread(file.fileno(), weight.nbytes, weight.offset)
        span = weight.nbytes - _WINDOW_BYTES
        starts = (weight.offset + span * index // (_WINDOWS - 1) for index in range(_WINDOWS))
        return b"".join(os.pread(file.fileno(), _WINDOW_BYTES, start) for start in starts)

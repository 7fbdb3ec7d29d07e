"""A hash of everything that gives the cache's bytes their meaning."""

from collections.abc import Iterator

import msgspec

from pdserve_runtime.cache.layout import COMPUTE_DTYPE, Layout
from pdserve_runtime.checkpoint.model import Model
from pdserve_runtime.checkpoint.sampling import digest, sample
from pdserve_runtime.checkpoint.shapes import MTP_PREFIX
from pdserve_runtime.contract import Device

# Raise this version when the manifest, the transfer messages or the meaning of a byte changes.
FORMAT_VERSION = 2


def identity(model: Model, layout: Layout, device: Device, backend: str) -> dict[str, str]:
    """What two pods must share to pair, named as a user knows it, with causes before effects.

    The block count is left out, so that pods with different memory still pair.
    """
    shape = msgspec.structs.asdict(model.architecture)
    shape |= msgspec.structs.asdict(shape.pop("rope"))
    tensors = [(t.name, t.kind, t.dtype, t.shape[1:]) for t in layout.tensors]
    fields = {
        "format version": FORMAT_VERSION,
        "transfer.backend": backend,
        "compute type": COMPUTE_DTYPE[device],
        "cache.dtype": layout.tensors[0].dtype,
        "cache.blockSize": layout.block_size,
        **{f"config.json {name}": value for name, value in shape.items()},
        "MTP layers": model.mtp_layers,
        "cache layout": digest([msgspec.json.encode(tensors)]),
        "weights": digest(_samples(model, mtp=False)),
        "MTP weights": digest(_samples(model, mtp=True)),
    }
    return {name: str(value) for name, value in fields.items()}


def fingerprint(fields: dict[str, str]) -> str:
    return digest([msgspec.json.encode(fields)])


def _samples(model: Model, *, mtp: bool) -> Iterator[bytes]:
    """Samples the weights' bytes, since two checkpoints of one shape have equal headers."""
    for name, weight in sorted(model.weights.items()):
        if name.startswith(MTP_PREFIX) == mtp:
            yield f"{name} {weight.dtype}".encode()
            yield sample(weight.file, weight.offset, weight.nbytes)

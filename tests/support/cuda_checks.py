"""Checks of the CUDA back end that run on a real GPU and on the stand-in alike.

This file is also a program, because a process cannot change its driver library once it has begun.
"""

import ctypes
import sys
from contextlib import ExitStack
from pathlib import Path

from pdserve_runtime.cache.messages import LeaseGranted, PullEnded
from tests.support.children import Consumer, Owner, make_launch, same_bytes

SETTINGS = {"device": "gpu", "cache": {"dtype": "block_wise_fp8"}, "speculative": {"method": "mtp"}}


def share_and_transfer(model, first_socket, second_socket, backend="zmq", env=None):
    """Bytes written through one cache's IPC handle cross owners, and show through the other's."""
    source_blocks, target_blocks = [5, 6, 7, 1, 30], [9, 3, 4, 20, 21]
    with ExitStack() as stack:
        for path in (first_socket, second_socket):
            launch = make_launch(model, path, **SETTINGS, transfer_backend=backend)
            stack.enter_context(Owner(launch, env))
        source = stack.enter_context(Consumer(first_socket, allocates=True))
        target = stack.enter_context(Consumer(second_socket, allocates=True))
        assert not any(data.any() for data in target.read().values())
        source.fill(seed=1)
        target.fill(seed=2)
        others = target.read([0, 2, 5, 22])

        source.grant(source_blocks)
        target.start_pull(source.expect(LeaseGranted).ticket, target_blocks)
        assert target.expect(PullEnded).error is None
        assert same_bytes(target.read(target_blocks), source.read(source_blocks))
        assert same_bytes(target.read([0, 2, 5, 22]), others)
        _check_dlpack(source)


def _check_dlpack(consumer):
    class DLTensor(ctypes.Structure):
        _fields_ = (
            ("data", ctypes.c_size_t),
            ("device", ctypes.c_int32 * 2),
            ("ndim", ctypes.c_int32),
            ("dtype", ctypes.c_uint8 * 4),
            ("shape", ctypes.POINTER(ctypes.c_int64)),
        )

    pointer = ctypes.pythonapi.PyCapsule_GetPointer
    pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    bases = set()
    for tensor in consumer.layout.tensors:
        capsule = consumer.cache.arena.view(tensor).__dlpack__(stream=1, max_version=(1, 2))
        described = DLTensor.from_address(pointer(capsule, b"dltensor"))
        assert list(described.device) == [2, 0], "CUDA device 0"
        assert list(described.dtype) == [1, 8, 1, 0], "uint8"
        assert described.shape[: described.ndim] == [consumer.layout.blocks, tensor.piece_bytes]
        bases.add(described.data - tensor.offset)
    assert len(bases) == 1, "one allocation"


if __name__ == "__main__":
    share_and_transfer(*map(Path, sys.argv[1:]))

"""The arena on CPU: a memfd, which has no name that could go stale."""

import fcntl
import mmap
import os
from typing import Self

import numpy as np

from pdserve_runtime.cache.arena import Blocks, Bytes, Handle
from pdserve_runtime.cache.layout import CacheTensor
from pdserve_runtime.errors import FatalError


class HostArena:
    def __init__(self, fd: int, nbytes: int) -> None:
        self._fd = fd
        self._bytes = np.frombuffer(mmap.mmap(fd, nbytes), np.uint8)

    @classmethod
    def allocate(cls, nbytes: int) -> Self:
        fd = os.memfd_create("pdserve-kv", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        try:
            # Commit the pages now, or a shortage would show only under load.
            os.posix_fallocate(fd, 0, nbytes)
        except OSError as error:
            os.close(fd)
            raise FatalError(
                "CacheTooLarge", f"cannot commit {nbytes} bytes of memory: {error.strerror}"
            ) from error
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        return cls(fd, nbytes)

    @classmethod
    def open(cls, handle: Handle, nbytes: int) -> Self:
        (fd,) = handle.fds
        return cls(fd, nbytes)

    @property
    def address(self) -> int:
        return int(self._bytes.ctypes.data)

    def make_current(self) -> None:
        """There is nothing to bind, since every thread sees the mapping."""

    def export(self) -> Handle:
        return Handle(fds=(self._fd,))

    def view(self, tensor: CacheTensor) -> Bytes:
        return self._bytes[tensor.offset : tensor.end].reshape(tensor.shape[0], -1)

    def read(self, tensor: CacheTensor, blocks: Blocks, out: Bytes) -> None:
        # "clip" avoids the extra buffer that `take` copies through in its default mode.
        self.view(tensor).take(blocks, axis=0, out=out, mode="clip")

    def write(self, tensor: CacheTensor, blocks: Blocks, pieces: Bytes) -> None:
        self.view(tensor)[blocks] = pieces

    def synchronize(self) -> None:
        """There is nothing to wait for, since shared memory is coherent."""

    def close(self) -> None:
        os.close(self._fd)
        self._bytes = np.empty(0, np.uint8)  # the memory is unmapped when its last view goes

"""Process settings that Python's library has no call for."""

import ctypes
import signal

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None)


def die_with_parent() -> None:
    """An orphan would hold its ports and its memory for ever."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def reuse_large_buffers() -> None:
    """Otherwise glibc maps each one afresh, and the page faults cost more than the work."""
    _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)

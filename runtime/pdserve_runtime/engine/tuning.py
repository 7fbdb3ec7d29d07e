"""Process settings that must be made before Paddle is imported."""

import ctypes
import os
import warnings
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    cpu = Path("/proc/cpuinfo").read_text()
    if "AuthenticAMD" in cpu and " avx2 " in cpu:
        # Paddle's MKL takes a path on AMD that is three times slower, unless told to use AVX2.
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
    # Otherwise glibc maps each activation afresh, and page faults cost more than the arithmetic.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
    warnings.filterwarnings("ignore", message="No ccache found")

"""Process settings that must be made before Paddle is imported."""

import os
import warnings
from pathlib import Path

from pdserve_runtime.libc import reuse_large_buffers


def tune_process(threads: int) -> None:
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    cpu = Path("/proc/cpuinfo").read_text()
    if "AuthenticAMD" in cpu and " avx2 " in cpu:
        # Paddle's MKL takes a path on AMD that is three times slower, unless told to use AVX2.
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
    reuse_large_buffers()
    warnings.filterwarnings("ignore", message="No ccache found")

"""What this machine lacks for `pdserve local`. The other commands need nothing of the kind."""

import ctypes
import platform
from importlib.util import find_spec


def missing_for_engine(*, gpu: bool) -> str | None:
    if (system := platform.system()) != "Linux":
        return f"Linux, and this is {system}; `render` and `status` work here"
    if find_spec("paddle") is None:
        if (machine := platform.machine()) != "x86_64":
            return f"Paddle 3.3, which has no wheel for {machine}"
        return f'Paddle; in the checkout, run `pip install ".[{"gpu" if gpu else "cpu"}]"`'
    try:
        ctypes.CDLL("libgomp.so.1")
    except OSError:
        return (
            "libgomp.so.1 for Paddle; install the package libgomp1 (Debian, Ubuntu)"
            " or libgomp (Fedora, conda-forge)"
        )
    return None

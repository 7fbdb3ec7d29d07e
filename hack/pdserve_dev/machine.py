"""Checks that come before a large download. They run before .venv exists."""

import ctypes
import platform

from pdserve_dev.errors import ToolError


def require_paddle_support(purpose: str) -> None:
    """Refuse a machine on which the engine cannot run outside a container."""
    system = f"{platform.system()} on {platform.machine()}"
    if system != "Linux on x86_64":
        raise ToolError(
            f"{purpose} needs Linux on x86_64, and this is {system}; "
            "`pip install .` gives `pdserve render`, `pdserve status` and `kubectl pd` here"
        )
    try:
        ctypes.CDLL("libgomp.so.1")
    except OSError:
        raise ToolError(
            f"{purpose} needs libgomp.so.1 for Paddle; install the package libgomp1 "
            "(Debian, Ubuntu) or libgomp (Fedora, conda-forge)"
        ) from None

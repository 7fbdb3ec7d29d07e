"""What this machine lacks for `pdserve local`. The other commands need nothing of the kind."""

import ctypes
import platform
import shutil
from importlib.util import find_spec

from pdserve_operator.api import Spec
from pdserve_operator.render.engines import ENGINE_PODS


def missing_for_engine(spec: Spec) -> str | None:
    if (system := platform.system()) != "Linux":
        return f"Linux, and this is {system}; `render` and `status` work here"
    if spec.abilities.embedded:
        return _missing_for_paddle(gpu=spec.decode.device == "gpu")
    if (local := ENGINE_PODS[spec.engine].local) is None:
        return f"another spec.engine: {spec.engine} runs only from its image, in a pod"
    absent = next((name for name in local.programs if shutil.which(name) is None), None)
    return absent and f"the command `{absent}` on PATH, since it runs {spec.engine} with no image"


def _missing_for_paddle(*, gpu: bool) -> str | None:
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

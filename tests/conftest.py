import itertools
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.checkpoints import write_checkpoint
from tests.support.ucx import LOOPBACK

# Tests run side by side, so a maths library's extra threads would only spin on busy cores.
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")

os.environ |= LOOPBACK | ONE_THREAD
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    # Both of these checks read the clock, and would fail on a busy machine.
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random checkpoint. Only a pod with `speculative` reads its MTP weights."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), mtp=True)


@pytest.fixture(scope="session")
def new_socket():
    """Makes paths for unix sockets, for which pytest's own folders can be too long."""
    numbers = itertools.count()
    with tempfile.TemporaryDirectory(prefix="pdserve-") as folder:
        yield lambda: Path(folder, f"{next(numbers)}.sock")

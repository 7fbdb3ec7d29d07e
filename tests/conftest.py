import itertools
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.checkpoints import write_checkpoint
from tests.support.ucx import LOOPBACK

os.environ |= LOOPBACK
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """It has MTP weights, which only a pod with `speculative` reads."""
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), mtp=True)


@pytest.fixture(scope="session")
def new_socket():
    """pytest's own folders can be too long for a unix socket's path."""
    numbers = itertools.count()
    with tempfile.TemporaryDirectory(prefix="pdserve-") as folder:
        yield lambda: Path(folder, f"{next(numbers)}.sock")

import pytest

from pdserve_runtime.cache.cuda import find_device
from pdserve_runtime.errors import FatalError


@pytest.fixture(autouse=True)
def real_gpu():
    try:
        find_device()
    except FatalError:
        pytest.skip("needs a CUDA device")

import itertools
from contextlib import ExitStack

import pytest

from tests.support import forks
from tests.support.engine_faults import EngineFaults
from tests.support.pulls import Sides

MTP = {"method": "mtp"}
FP8_MTP = {"cache": {"dtype": "block_wise_fp8"}, "speculative": MTP}  # has every kind of tensor


@pytest.fixture(scope="session", autouse=True)
def quick_starts():
    with forks.forking():
        yield


@pytest.fixture
def faults(tmp_path_factory):
    return EngineFaults(tmp_path_factory.mktemp("faults"))


@pytest.fixture(scope="session")
def no_engine(tmp_path_factory):
    """The environment of a pod whose engine never starts, for tests that need only its cache."""
    return EngineFaults(tmp_path_factory.mktemp("faults")).hold_starts().env


@pytest.fixture
def keep():
    """Enters a context manager for the length of the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(scope="module", params=["zmq", "nixl"])
def backend(request):
    return request.param


@pytest.fixture
def side(tiny_model, backend, new_socket, keep):
    return Sides(tiny_model, backend, new_socket, keep)


@pytest.fixture(
    params=list(itertools.product(["mtp", "none"], ["block_wise_fp8", "bfloat16", "auto"])),
    ids="-".join,
)
def cache_kind(request):
    """Pod settings for every mix of MTP and cache type."""
    method, dtype = request.param
    return {"cache": {"dtype": dtype}, "speculative": MTP if method == "mtp" else None}


def tensor_names(cache_kind):
    """The tiny model's cache tensors, listed without the layout code so that they check it."""
    layers = range(3 if cache_kind["speculative"] else 2)
    parts = ["key", "value"]
    if cache_kind["cache"]["dtype"] == "block_wise_fp8":
        parts += ["key_scale", "value_scale"]
    return {f"{part}.{layer}" for layer in layers for part in parts}

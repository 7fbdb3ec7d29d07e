"""These tests run on the real vLLM that `hack/engines` names, and otherwise on its stand-in."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.pods import Router
from tests.support.vllm_pods import STAND_IN, START_SECONDS, VllmPod

REAL = os.environ.get("PDSERVE_TEST_VLLM")
LEASE_SECONDS = 20
TOOL_ARGS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")

collect_ignore_glob = [] if REAL else ["test_real_*.py"]


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.timeout(2 * START_SECONDS))


class Pair(NamedTuple):
    router: Router
    prefill: VllmPod
    decode: VllmPod


@pytest.fixture(scope="session")
def model(request):
    return Path(os.environ["PDSERVE_TEST_MODEL"]) if REAL else request.getfixturevalue("tiny_model")


@pytest.fixture(scope="session")
def new_pod(model):
    """Starts a pod that pairs with the shared ones, unless its arguments say otherwise."""
    return partial(
        VllmPod,
        model=model,
        command=REAL or STAND_IN,
        args=TOOL_ARGS,
        settings={"lease_seconds": LEASE_SECONDS, "frozen_seconds": 240},
    )


@pytest.fixture(scope="session")
def shared_pods(new_pod):
    with new_pod(role="prefill") as prefill, new_pod(role="decode") as decode:
        yield prefill.wait_ready(), decode.wait_ready()


@pytest.fixture
def pair(shared_pods):
    """A new router before the shared pods, whose engines must outlive every test."""
    engines = [pod.engine.pid for pod in shared_pods]
    with Router(*shared_pods) as router:
        yield Pair(router.wait_pods(*shared_pods), *shared_pods)
    assert [pod.engine.pid for pod in shared_pods if pod.engine.poll() is None] == engines
    assert [pod.status().phase for pod in shared_pods] == ["Ready", "Ready"]


@pytest.fixture
def keep():
    with ExitStack() as stack:
        yield stack.enter_context

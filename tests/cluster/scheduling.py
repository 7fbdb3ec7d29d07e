"""A pytest plugin that lets several workers share the one cluster.

Each worker has a namespace of its own, which is all that most tests need. Two marks cover the rest:

- `xdist_group(NAME)`: the tests of a group run on one worker, one after the other. It is for tests
  that share a deployment, or something of the node's, such as its GPU count or a port.
- `exclusive`: the test stops the operator, changes the chart or restarts the API server. Such tests
  run last, once every other worker has finished.
"""

import fcntl
import functools
import os
from pathlib import Path

import pytest

_FOLDER = Path(__file__).parent


def _is_exclusive(item):
    return item.get_closest_marker("exclusive") is not None


@functools.cache
def _lock_file():
    return Path(os.environ["PDSERVE_SHARED_DIR"], "tests.lock").open("w")


def pytest_collection_modifyitems(items):
    for item in items:
        if _FOLDER in item.path.parents:
            item.add_marker(pytest.mark.timeout(900))  # longer than any one wait of a test
        if _is_exclusive(item):
            item.add_marker(pytest.mark.xdist_group("exclusive"))
    # Chaos is the very last: controllers take a minute to recover from its API server restart.
    items.sort(key=lambda item: (_is_exclusive(item), item.path.name == "test_chaos.py"))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """A worker keeps its lock between tests, since a module's deployment outlives each of them.

    The wait for the lock is outside a test's timeout. The other workers' timeouts bound it.
    """
    if "PDSERVE_SHARED_DIR" not in os.environ:  # the `cluster` fixture says what is wrong
        return (yield)
    fcntl.flock(_lock_file(), fcntl.LOCK_EX if _is_exclusive(item) else fcntl.LOCK_SH)
    try:
        return (yield)
    finally:
        if nextitem is None:
            fcntl.flock(_lock_file(), fcntl.LOCK_UN)

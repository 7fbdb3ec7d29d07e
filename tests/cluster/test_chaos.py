"""A short chaos run. `make chaos` adds the faults that take longest to be noticed."""

import pytest

from tests.cluster.chaos.faults import QUICK
from tests.cluster.chaos.run import run

FAULTS = [
    *QUICK,
    *(f"SIGKILL {process}" for process in ("engine", "owner", "supervisor", "router")),
    "SIGSTOP engine",
    "restart the API server",
]


@pytest.mark.slow
@pytest.mark.exclusive
def test_no_fault_gives_a_wrong_token_or_a_hang(space, models):
    result = run(space, models, FAULTS, seed=1)
    assert result.outcomes.keys() <= {"right", "lost with their router"}
    assert result.outcomes["right"] > 5 * len(FAULTS)

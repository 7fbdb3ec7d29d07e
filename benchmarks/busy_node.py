"""The quickstart's start on a machine that runs four busy loops for each core.

    hack/cluster run python -m benchmarks.busy_node

The loops run beside the cluster, so the control plane and the operator are short of CPU too. The
same start is first timed with no loops. No container may restart, and no other operator may lead.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from itertools import pairwise

import yaml

from benchmarks.report import Row, report
from pdserve_operator.objects import Object
from pdserve_runtime.process.host import die_with_parent
from tests.cluster.cluster import Cluster, restarts
from tests.cluster.workspace import Workspace
from tests.unit.operator.builders import REPO

LOOPS_PER_CORE = 4
DEADLINE_SECONDS = 1800  # the quickstart's startupTimeoutSeconds
NAME = "busy-node"


@contextmanager
def busy_loops() -> Iterator[None]:
    with ExitStack() as running:
        for _ in range(LOOPS_PER_CORE * len(os.sched_getaffinity(0))):
            command = [sys.executable, "-c", "while True: pass"]
            # Some kernels share CPU by session, where loops in one session would count as one.
            loop = subprocess.Popen(command, start_new_session=True, preexec_fn=die_with_parent)
            running.enter_context(loop)
            running.callback(loop.kill)
        yield


def start(space: Workspace, leases: list[Object]) -> tuple[float, int]:
    """Returns the seconds until every pod is Ready, and their restarts. Samples the Lease."""
    manifest = yaml.safe_load((REPO / "examples/quickstart.yaml").read_text())
    manifest["metadata"]["name"] = NAME
    began = time.monotonic()
    space.apply(manifest)
    try:
        while space.get("pddeployments", NAME).get("status", {}).get("reason") != "Serving":
            if time.monotonic() > began + DEADLINE_SECONDS:
                raise TimeoutError(f"not Ready in {DEADLINE_SECONDS} s:\n{space.describe()}")
            leases += [lease["spec"] for lease in space.cluster.find("leases", "pdserve-system")]
            time.sleep(1)
        return time.monotonic() - began, sum(map(restarts, space.pods()))
    finally:
        space.kubectl("delete", "pd", NAME, "--cascade=foreground")


def main() -> int:
    cluster = Cluster()
    space = Workspace(cluster, "default", NAME)
    operator_restarts = sum(map(restarts, cluster.find("pods", "pdserve-system")))
    quiet_seconds, _ = start(space, [])
    leases: list[Object] = []
    with busy_loops():
        seconds, pod_restarts = start(space, leases)
    operator_restarts = (
        sum(map(restarts, cluster.find("pods", "pdserve-system"))) - operator_restarts
    )
    renewals = [datetime.fromisoformat(one["renewTime"]) for one in leases if "renewTime" in one]
    longest_gap = max((later - earlier).total_seconds() for earlier, later in pairwise(renewals))
    rows = [
        Row("To Ready, quiet", quiet_seconds, "s"),
        Row("To Ready, busy", seconds, "s"),
        Row("Restarts of its containers", pod_restarts, at_most=0),
        Row("Restarts of the operator", operator_restarts, at_most=0),
        Row("Holders of the Lease", len({one.get("holderIdentity") for one in leases}), at_most=1),
        Row("Longest time between renewals", longest_gap, "s"),
    ]
    return report(f"The quickstart beside {LOOPS_PER_CORE} busy loops for each core", rows)


if __name__ == "__main__":
    sys.exit(main())

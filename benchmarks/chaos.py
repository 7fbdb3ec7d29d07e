"""The long chaos run: `make chaos FAULTS=205 SEED=1`."""

import statistics
import sys

from benchmarks.report import Row, report
from tests.cluster.chaos.arena import LEASE_SECONDS
from tests.cluster.chaos.run import deck, run
from tests.cluster.cluster import Cluster
from tests.cluster.workspace import models_folder, new_workspace


def main(faults: int, seed: int) -> int:
    with models_folder() as models, new_workspace(Cluster(), models) as space:
        try:
            result = run(space, models, deck(faults, seed), seed)
        except Exception:
            print(space.describe())
            raise
    (first_descriptors, first_bytes), (descriptors, private) = result.usage[0], result.usage[-1]
    rows = [
        Row("Faults", faults),
        *(Row(f"Requests: {name}", count) for name, count in result.outcomes.items()),
        *(Row(f"The witness router's {name}", count) for name, count in result.recoveries.items()),
        Row(
            "Longest wait for free blocks", max(result.freeing_seconds), "s", at_most=LEASE_SECONDS
        ),
        Row("Witnesses' descriptors", descriptors, at_most=1.1 * first_descriptors),
        Row("The same, a tenth into the run", first_descriptors),
        Row("Witnesses' memory", private / 1e6, "MB", at_most=1.05 * first_bytes / 1e6),
        Row("The same, a tenth into the run", first_bytes / 1e6, "MB"),
    ]
    for name, seconds in sorted(result.recovery_seconds.items()):
        what = f"{name}, {len(seconds)} times: median recovery (longest {max(seconds):.1f} s)"
        rows.append(Row(what, statistics.median(seconds), "s"))
    return report(f"Chaos, seed {seed}: no answer was wrong, hung, or failed with no excuse", rows)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

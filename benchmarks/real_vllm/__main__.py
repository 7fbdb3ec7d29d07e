"""Runs the benchmarks that its arguments name. It needs what `hack/engines` provides."""

import os
import sys
from pathlib import Path

from benchmarks.real_vllm import faults, ready, rollout
from benchmarks.real_vllm.engines import Engines

# `ready` times the first start, and `faults` ends engines, so the order is fixed.
BENCHMARKS = {"ready": ready.run, "rollout": rollout.run, "faults": faults.run}


def main(names: list[str]) -> int:
    command, model = map(os.environ.get, ("PDSERVE_TEST_VLLM", "PDSERVE_TEST_MODEL"))
    if not (command and model and names and set(names) <= BENCHMARKS.keys()):
        sys.exit(f"usage: hack/engines python -m {__package__} {'|'.join(BENCHMARKS)}...")
    with Engines(Path(command), Path(model)) as engines:
        return max(run(engines) for name, run in BENCHMARKS.items() if name in names)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""A STAND-IN for a slow disk: the cache owner's hash waits while the file in $HOLD exists."""

import os
import sys
import time
from pathlib import Path

if "pdserve_runtime.builtin.owner" in sys.orig_argv:
    from pdserve_runtime.checkpoint import hashing
    from pdserve_runtime.process import progress

    real_hash, progress.REPORT_SECONDS = hashing.new_hash, 0.1

    def held_hash(*data):
        while not data and Path(os.environ["HOLD"]).exists():  # small files are hashed at once
            time.sleep(0.01)
        return real_hash(*data)

    hashing.new_hash = held_hash

"""Where things are: in the checkout, and in the per-user cache that all checkouts share."""

import os
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
HACK = REPO / "hack"
VENV = REPO / ".venv"
VENV_BIN = VENV / "bin"
CONSTRAINTS = REPO / "constraints.txt"

CACHE = (Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pdserve").resolve()
TOOLS = CACHE / "tools"
BUILD = CACHE / "build"
STATE = CACHE / "cluster"  # exists from the start of `up` to the end of `down`
LOGS = CACHE / "logs"  # kept after `down`, so that a failure can be looked into
KUBECONFIG = STATE / "kubeconfig"
PREVIOUS_RELEASE = STATE / "previous-release"  # exists once its images are on the node
SHARED = CACHE / "shared"  # the node sees it at the same path
MODEL_CACHE = SHARED / "model-cache"
MTP_HEAD = SHARED / "mtp-head"

"""Set-up, cluster and image tooling for a checkout. Not part of the distribution."""

import os
import sys

from pdserve_dev import paths

# The version is checked here, since an old Python cannot even import the other modules.
if not (3, 11) <= sys.version_info[:2] <= (3, 13):
    _python = str(paths.VENV_BIN / "python")
    if os.access(_python, os.X_OK) and sys.prefix != str(paths.VENV):
        os.execv(_python, [_python, *sys.argv])
    sys.exit(
        f"error: pdserve needs Python 3.11 to 3.13, and {sys.executable} is "
        f"{sys.version.split()[0]}; name another, as in `make PYTHON=python3.12 demo`"
    )

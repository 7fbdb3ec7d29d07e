"""The images that a development cluster runs, and what building them takes."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pdserve_dev.pip_settings import PipSettings

# By Dockerfile target. hack/dev-values.yaml gives the chart the same names.
TAGS = {target: f"localhost/pdserve/{target}:dev" for target in ("operator", "runtime")}
PREVIOUS_TAGS = {target: f"localhost/pdserve/{target}:previous" for target in TAGS}


@contextmanager
def secret_flags() -> Iterator[list[str]]:
    """Flags, the same for docker and buildah, that lend a build the user's index and CA bundle."""
    settings = PipSettings.read()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "pip.conf")
        config.write_text(settings.image_pip_conf(cert_path="/run/secrets/ca.crt"))
        flags = [f"--secret=id=pip.conf,src={config}"]
        if settings.cert:
            flags.append(f"--secret=id=ca.crt,src={settings.cert}")
        yield flags

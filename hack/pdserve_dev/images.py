"""The images that a development cluster runs, and what building them takes."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pdserve_dev import caching
from pdserve_dev.pip_settings import PipSettings

# By Dockerfile target. hack/dev-values.yaml gives the chart the same names.
TAGS = {target: f"localhost/pdserve/{target}:dev" for target in ("operator", "runtime")}
PREVIOUS_TAGS = {target: f"localhost/pdserve/{target}:previous" for target in TAGS}
# Real vLLM for the tests and the demo. It is no target of the Dockerfile, whose images users push.
VLLM_TAG = "localhost/pdserve/vllm-for-tests:dev"


def source_digest(source: Path) -> str:
    """A digest of all that a build reads. .dockerignore admits each such path with a `!` line."""
    rules = (source / ".dockerignore").read_text().splitlines()
    names = ["Dockerfile", ".dockerignore", *(rule[1:] for rule in rules if rule.startswith("!"))]
    files = sorted(
        path.relative_to(source)
        for name in names
        for root in source.glob(name)
        for path in (root, *root.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    )
    return caching.digest([(str(file), (source / file).read_bytes()) for file in files])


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

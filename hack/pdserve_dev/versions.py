"""The versions of Kubernetes that the development cluster can run."""

import os
from dataclasses import dataclass

from pdserve_dev.errors import ToolError

VARIABLE = "PDSERVE_KUBERNETES"


@dataclass(frozen=True)
class Kubernetes:
    minor: str
    conda_release: str
    # A node image works only with the kind release that published it. It is pinned by digest,
    # because a later release may publish the same tag again.
    kind_release: str
    node_tag: str
    node_digest: str

    @property
    def node_image(self) -> str:
        return f"kindest/node:{self.node_tag}@sha256:{self.node_digest}"


DEFAULT = Kubernetes(
    minor="1.34",
    conda_release="1.34.3",
    kind_release="0.31.0",
    node_tag="v1.34.3",
    node_digest="08497ee19eace7b4b5348db5c6a1591d7752b164530a36f855cb0f2bdcbadd48",
)
# The oldest that the chart accepts.
OLDEST = Kubernetes(
    minor="1.30",
    conda_release="1.30.3",
    kind_release="0.29.0",
    node_tag="v1.30.13",
    node_digest="397209b3d947d154f6641f2d0ce8d473732bd91c87d9575ade99049aa33cd648",
)


def wanted() -> Kubernetes:
    known = {version.minor: version for version in (OLDEST, DEFAULT)}
    minor = os.environ.get(VARIABLE) or DEFAULT.minor
    if minor not in known:
        raise ToolError(f"{VARIABLE} must be {' or '.join(known)}, not {minor!r}")
    return known[minor]

"""Choosing between kind and the namespace cluster."""

from pdserve_dev.cluster import BACKEND_FILE, Cluster
from pdserve_dev.errors import ToolError
from pdserve_dev.kind import KindCluster
from pdserve_dev.namespaces.cluster import NamespaceCluster


class NoClusterError(ToolError):
    """This machine, or this user, can start neither kind of cluster."""


def existing() -> Cluster | None:
    """The cluster whose state is on disk, alive or not."""
    backend = BACKEND_FILE.read_text() if BACKEND_FILE.exists() else ""
    if backend == KindCluster.backend:
        return KindCluster()
    if backend == NamespaceCluster.backend:
        return NamespaceCluster()
    return None


def running() -> Cluster:
    cluster = existing()
    if cluster is None or not cluster.is_up():
        raise ToolError("the cluster is not up; start it with `make up`")
    return cluster


def choose() -> Cluster:
    if cluster := existing():
        return cluster
    if not (against_kind := KindCluster.obstacle()):
        return KindCluster()
    if not (against_namespaces := NamespaceCluster.obstacle()):
        return NamespaceCluster()
    raise NoClusterError(
        f"no cluster can start here: kind {against_kind}, "
        f"and the namespace cluster {against_namespaces}"
    )

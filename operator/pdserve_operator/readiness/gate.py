"""What the cache-ready gate should say. No I/O.

Kubernetes keeps a gate True across a container restart. So a True gate names the container and
the cache incarnation that it vouches for, and holds for those alone.
"""

from typing import NamedTuple

from pdserve_operator.api.names import (
    CACHE_NOT_READY,
    CACHE_READY_GATE,
    NO_FAILURE,
    NOT_RUNNING,
    RUNTIME_CONTAINER,
    SUPERVISOR_CONTAINER,
    UNREACHABLE,
)
from pdserve_operator.objects import Object, condition_of
from pdserve_runtime.contract import PodStatus


class Gate(NamedTuple):
    ready: bool
    reason: str
    message: str


class Instance(NamedTuple):
    """One run of the container that holds a pod's supervisor."""

    address: str
    container_id: str


class Unreachable(NamedTuple):
    cause: str


Report = PodStatus | Unreachable | None  # the latest from an instance; None before the first


def has_gate(pod: Object) -> bool:
    return {"conditionType": CACHE_READY_GATE} in pod["spec"].get("readinessGates", [])


def running_instance(pod: Object) -> Instance | None:
    status = pod["status"]
    sidecars = [
        c for c in status.get("initContainerStatuses", []) if c["name"] == SUPERVISOR_CONTAINER
    ]
    runtimes = [c for c in status.get("containerStatuses", []) if c["name"] == RUNTIME_CONTAINER]
    for container in sidecars or runtimes:
        if "running" in container["state"] and status.get("podIP"):
            return Instance(status["podIP"], container["containerID"].rpartition("/")[2][:12])
    return None


def current_gate(pod: Object, name: str = CACHE_READY_GATE) -> Gate | None:
    found = condition_of(pod, name)
    if not found:
        return None
    return Gate(found["status"] == "True", found.get("reason", ""), found.get("message", ""))


def wanted_gate(pod: Object, report: Report, name: str = CACHE_READY_GATE) -> Gate | None:
    """Until the cache is ready, and while the pod is silent, the same holds for either gate."""
    current, instance = current_gate(pod, name), running_instance(pod)
    if instance is None:
        return current and Gate(False, NOT_RUNNING, "its container is not running")
    vouches_for = f"in container {instance.container_id}"
    if report is None:
        stale = current and current.ready and not current.message.endswith(vouches_for)
        return Gate(False, CACHE_NOT_READY, "its container has restarted") if stale else current
    if isinstance(report, Unreachable):
        # If the fault is on the operator's side, closing gates would stop every healthy pod.
        # The kubelet's probe covers a pod that is really gone.
        if current and current.ready and current.message.endswith(vouches_for):
            return current
        # A supervisor that gave its cause and ended is silent before the kubelet reports the exit.
        has_cause = current and not current.ready and current.reason not in NO_FAILURE
        if has_cause and name == CACHE_READY_GATE:
            return current
        return Gate(False, UNREACHABLE, f"the operator cannot read its /status: {report.cause}")
    if report.cause:
        return Gate(False, report.cause.reason, report.cause.message)
    if report.cache:
        return Gate(True, "CacheReady", f"incarnation {report.cache.incarnation} {vouches_for}")
    return Gate(False, CACHE_NOT_READY, report.stage)


def as_condition(gate: Gate, pod: Object, now: str, name: str = CACHE_READY_GATE) -> Object:
    current = current_gate(pod, name)
    condition = {
        "type": name,
        "status": str(gate.ready),
        "reason": gate.reason,
        "message": gate.message,
    }
    # From True to True is a new incarnation, and so a transition as well.
    if current is None or current.ready or gate.ready:
        condition["lastTransitionTime"] = now
    return condition

"""Why a pod is not Ready, from what Kubernetes records about it."""

from collections.abc import Iterator
from typing import NamedTuple

from pdserve_operator.api.names import CACHE_READY_GATE, GPU_RESOURCE
from pdserve_operator.fleet import PodSet, is_ready, unschedulable_message
from pdserve_operator.objects import Object, condition_of, name_of
from pdserve_runtime.contract import Failure

_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_NORMAL_WAITS = {"ContainerCreating", "PodInitializing", "CrashLoopBackOff"}


class Finding(NamedTuple):
    reason: str
    message: str


def failures(pod_set: PodSet) -> Iterator[Finding]:
    """What is wrong with a set, as opposed to merely not ready yet."""
    if (refusal := pod_set.create_failure) is not None:
        yield Finding("PodCreateFailed", f"{refusal} (ReplicaSet {pod_set.name})")
    for pod in pod_set.active:
        if not is_ready(pod) and (found := _pod_failure(pod)):
            yield Finding(found.reason, f"{found.message} (pod {name_of(pod)})")


def waiting_for(pod: Object) -> str:
    """What a pod that has not failed is doing."""
    if not any("running" in container["state"] for container in _containers(pod)):
        return "its container has not started"
    gate = condition_of(pod, CACHE_READY_GATE)
    if gate.get("status") == "False":
        return str(gate.get("message", ""))
    if gate.get("status") == "True":
        return "its cache is ready, but not yet its engine"
    return "its readiness probe has not passed"


def _pod_failure(pod: Object) -> Finding | None:
    if (verdict := unschedulable_message(pod)) is not None:
        if f"Insufficient {GPU_RESOURCE}" in verdict:
            return Finding("InsufficientGPU", f"no node has a free {GPU_RESOURCE}: {verdict}")
        return Finding("Unschedulable", verdict)
    found = (_container_failure(pod, c) for c in _containers(pod) if not c.get("ready"))
    return next(filter(None, found), None)


def _containers(pod: Object) -> list[Object]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def _container_failure(pod: Object, container: Object) -> Finding | None:
    waiting = container["state"].get("waiting", {})
    reason, detail = waiting.get("reason"), waiting.get("message", "")
    if reason in _PULL_FAILURES:
        return Finding("ImagePullFailed", f"cannot pull {container['image']}: {detail}")
    if reason and reason not in _NORMAL_WAITS:
        return Finding("ContainerStartFailed", f"{reason}: {detail}")

    # The last exit still counts while the next attempt runs, or a crash loop would flicker.
    ended = container["state"].get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended:
        return None
    last_words = ended.get("message", "").strip()
    own_cause = Failure.from_termination_message(last_words)
    if ended.get("reason") == "OOMKilled":
        message = f"out of memory {_memory_limit(pod, container['name'])}"
        return Finding("OOMKilled", f"{message}: {own_cause.message}" if own_cause else message)
    if own_cause:
        return Finding(own_cause.reason, own_cause.message)
    message = f"container {container['name']} exited with code {ended['exitCode']}"
    last_line = last_words.rpartition("\n")[2]
    return Finding("ContainerExited", f"{message}: {last_line}" if last_line else message)


def _memory_limit(pod: Object, container_name: str) -> str:
    containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
    (container,) = (found for found in containers if found["name"] == container_name)
    limit = container.get("resources", {}).get("limits", {}).get("memory")
    return f"at the limit of {limit}" if limit else "on the node, with no limit set"

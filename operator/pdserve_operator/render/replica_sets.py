"""One ReplicaSet per role and template."""

from pdserve_operator.api import Defaults, PDDeployment
from pdserve_operator.api.names import DEFAULTS_ANNOTATION, REVISION_LABEL, TEMPLATE_LABEL, PodRole
from pdserve_operator.objects import Object
from pdserve_operator.render.hashes import revision, template_hash
from pdserve_operator.render.merge import TemplateError, strategic_merge
from pdserve_operator.render.metadata import child_metadata, role_labels, role_name
from pdserve_operator.render.model_pod import model_pod
from pdserve_operator.render.router import router_pod


def replica_set(deployment: PDDeployment, role: PodRole, defaults: Defaults) -> Object:
    spec = deployment.spec
    template = template_hash(spec, role)
    selector = role_labels(deployment, role) | {TEMPLATE_LABEL: template}
    labels = selector | {REVISION_LABEL: revision(spec)}
    if role == "router":
        pod, overlay = router_pod(deployment, defaults), spec.router.pod_template
    else:
        pod, overlay = model_pod(deployment, role, defaults), spec.role(role).pod_template

    pod_metadata = overlay.metadata.model_dump(exclude_defaults=True)
    pod_metadata["labels"] = overlay.metadata.labels | labels
    metadata = child_metadata(deployment, f"{role_name(deployment, role)}-{template}", labels)
    metadata["annotations"] = {DEFAULTS_ANNOTATION: defaults.model_dump_json()}
    return {
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "metadata": metadata,
        "spec": {
            "replicas": spec.replicas(role),
            "selector": {"matchLabels": selector},
            "template": {
                "metadata": pod_metadata,
                "spec": _overlay(pod, overlay.spec, f"spec.{role}.podTemplate.spec"),
            },
        },
    }


def _overlay(ours: Object, theirs: Object, path: str) -> Object:
    """Merge the user's pod spec over ours, keeping what readiness depends on."""
    pod = strategic_merge(ours, theirs, path)
    (main,) = ours["containers"]
    containers = {container["name"]: container for container in pod.get("containers", [])}
    if main["name"] not in containers:
        raise TemplateError(f"{path}.containers: cannot remove the container {main['name']!r}")
    for name, container in containers.items():
        if "image" not in container:
            raise TemplateError(
                f"{path}.containers: {name!r} has no image; to change ours, name {main['name']!r}"
            )

    merged = containers[main["name"]]
    _keep_probes(main, merged)
    if gates := ours.get("readinessGates"):
        added = [gate for gate in pod.get("readinessGates", []) if gate not in gates]
        pod["readinessGates"] = gates + added
    if "initContainers" in ours:
        _keep_sidecar(ours, pod, path)
        merged["lifecycle"] = merged.get("lifecycle", {}) | main["lifecycle"]  # the drain
    return pod


def _keep_probes(ours: Object, merged: Object) -> None:
    """Timings may be tuned, but not what is asked."""
    for probe in ("readinessProbe", "livenessProbe"):
        if probe in ours:
            merged[probe] = (merged.get(probe) or ours[probe]) | {"httpGet": ours[probe]["httpGet"]}


def _keep_sidecar(ours: Object, pod: Object, path: str) -> None:
    """A supervisor in a container of its own must still see the engine, and no other."""
    kept = {container["name"]: container for container in pod.get("initContainers", [])}
    for container in ours["initContainers"]:
        if (name := container["name"]) not in kept:
            raise TemplateError(f"{path}.initContainers: cannot remove the container {name!r}")
        _keep_probes(container, kept[name])
        if "restartPolicy" in container:
            kept[name]["restartPolicy"] = container["restartPolicy"]
    if pod.get("shareProcessNamespace") is not True:
        raise TemplateError(f"{path}.shareProcessNamespace: the supervisor needs it")
    if pod.get("hostIPC"):
        raise TemplateError(f"{path}.hostIPC: pods on one node would share message queues")

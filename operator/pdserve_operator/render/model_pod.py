"""The pod of a prefill or decode replica: what its engine needs, and what every engine gets."""

from pdserve_operator.api import Defaults, PDDeployment, Spec, names
from pdserve_operator.objects import Object
from pdserve_operator.render.config import pod_config
from pdserve_operator.render.engines import ENGINE_PODS
from pdserve_operator.render.keys import add_pod_key
from pdserve_operator.render.merge import TemplateError, overlay_pod
from pdserve_runtime.contract import Role

# A pod with no requests gets almost no CPU on a busy node, and is the first to be evicted.
_DEFAULT_REQUESTS = {"cpu": "100m", "memory": "512Mi"}


def model_pod(deployment: PDDeployment, role: Role, defaults: Defaults, revision: str) -> Object:
    spec, role_spec = deployment.spec, deployment.spec.role(role)
    engine = ENGINE_PODS[spec.engine]
    _check_agreed_args(spec)
    pod = engine.pod(spec, pod_config(deployment, role, revision), defaults)
    (container,) = pod["containers"]
    container |= _without_empty({"args": list(role_spec.args)})
    gpus = {role_spec.gpu_name: str(role_spec.gpus)} if role_spec.gpus else {}
    container["resources"] = {kind: amounts | gpus for kind, amounts in role_spec.resources}
    sidecars = [c for c in pod.get("initContainers", []) if c["name"] == names.SUPERVISOR_CONTAINER]
    add_pod_key(pod, sidecars[0] if sidecars else container, deployment)
    pod["automountServiceAccountToken"] = False
    pod["readinessGates"] = [
        {"conditionType": gate} for gate in (names.CACHE_READY_GATE, names.TRANSFER_GATE)
    ]
    pod |= _without_empty(
        {
            "tolerations": defaults.tolerations,
            "nodeSelector": defaults.node_selector,
            "priorityClassName": defaults.priority_class_name,
            "runtimeClassName": defaults.runtime_class_name,
        }
    )
    path = f"spec.{role}.podTemplate.spec"
    merged = overlay_pod(pod, role_spec.pod_template.spec, path)
    engine.protect(pod, merged, path)
    if "resources" not in merged:  # else the podTemplate gives requests for the pod as a whole
        _request_by_default(merged)
    return merged


def _check_agreed_args(spec: Spec) -> None:
    """Prefill pods that only a PDScaler asks for are held to the same by their fingerprint."""
    agreed_args = ENGINE_PODS[spec.engine].agreed_args
    prefill, decode = agreed_args(spec.prefill.args), agreed_args(spec.decode.args)
    unequal = sorted({flag for flag, _ in prefill.items() ^ decode.items()})
    if unequal and spec.prefill.replicas:
        raise TemplateError(
            f"spec.prefill.args: must have the same {', '.join(unequal)} as decode.args,"
            " since both roles must read a prompt alike and compute the same KV"
        )


def _request_by_default(pod: Object) -> None:
    """Kubernetes takes a limit as the request, so a default is added only where there is none."""
    container = next(c for c in pod["containers"] if c["name"] == names.RUNTIME_CONTAINER)
    given = container.get("resources", {})
    limits = given.get("limits", {})
    requests = {name: value for name, value in _DEFAULT_REQUESTS.items() if name not in limits}
    requests |= given.get("requests", {})
    container["resources"] = _without_empty(given | {"requests": requests})


def _without_empty(fields: Object) -> Object:
    return {name: value for name, value in fields.items() if value}

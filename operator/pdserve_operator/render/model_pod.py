"""The pod of a prefill or decode replica: what its engine needs, and what every engine gets."""

from collections.abc import Callable

from pdserve_operator.api import Defaults, PDDeployment, RoleSpec
from pdserve_operator.api.names import CACHE_READY_GATE, GPU_RESOURCE, TRANSFER_GATE
from pdserve_operator.objects import Object
from pdserve_operator.render.engines.builtin import builtin_pod
from pdserve_operator.render.engines.fastdeploy import fastdeploy_pod
from pdserve_runtime.contract import EngineName, Role

# Each gives a pod whose one container runs the model, and in which a supervisor answers on the
# HTTP port. The rest of the operator knows an engine only by its `Abilities`.
_ENGINE_PODS: dict[EngineName, Callable[[PDDeployment, Role, Defaults], Object]] = {
    "builtin": builtin_pod,
    "fastdeploy": fastdeploy_pod,
}


def model_pod(deployment: PDDeployment, role: Role, defaults: Defaults) -> Object:
    role_spec = deployment.spec.role(role)
    pod = _ENGINE_PODS[deployment.spec.engine](deployment, role, defaults)
    (container,) = pod["containers"]
    container |= _without_empty({"args": list(role_spec.args), "resources": _resources(role_spec)})
    pod["automountServiceAccountToken"] = False
    pod["readinessGates"] = [{"conditionType": gate} for gate in (CACHE_READY_GATE, TRANSFER_GATE)]
    return pod | _without_empty(
        {
            "tolerations": defaults.tolerations,
            "nodeSelector": defaults.node_selector,
            "priorityClassName": defaults.priority_class_name,
            "runtimeClassName": defaults.runtime_class_name,
        }
    )


def _resources(role: RoleSpec) -> Object:
    gpus = {GPU_RESOURCE: str(role.gpus)} if role.gpus else {}
    return _without_empty(
        {"requests": role.resources.requests | gpus, "limits": role.resources.limits | gpus}
    )


def _without_empty(fields: Object) -> Object:
    return {name: value for name, value in fields.items() if value}

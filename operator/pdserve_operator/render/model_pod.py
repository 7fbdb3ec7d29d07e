"""The pod of a prefill or decode replica: what its engine needs, and what every engine gets."""

from pdserve_operator.api import Defaults, PDDeployment, RoleSpec
from pdserve_operator.api.names import CACHE_READY_GATE, GPU_RESOURCE, TRANSFER_GATE
from pdserve_operator.objects import Object
from pdserve_operator.render.config import pod_config
from pdserve_operator.render.engines import ENGINE_PODS
from pdserve_operator.render.merge import overlay_pod
from pdserve_runtime.contract import Role


def model_pod(deployment: PDDeployment, role: Role, defaults: Defaults, revision: str) -> Object:
    spec, role_spec = deployment.spec, deployment.spec.role(role)
    engine = ENGINE_PODS[spec.engine]
    pod = engine.pod(spec, pod_config(deployment, role, revision), defaults)
    (container,) = pod["containers"]
    container |= _without_empty({"args": list(role_spec.args), "resources": _resources(role_spec)})
    pod["automountServiceAccountToken"] = False
    pod["readinessGates"] = [{"conditionType": gate} for gate in (CACHE_READY_GATE, TRANSFER_GATE)]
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
    return merged


def _resources(role: RoleSpec) -> Object:
    gpus = {GPU_RESOURCE: str(role.gpus)} if role.gpus else {}
    return _without_empty(
        {"requests": role.resources.requests | gpus, "limits": role.resources.limits | gpus}
    )


def _without_empty(fields: Object) -> Object:
    return {name: value for name, value in fields.items() if value}

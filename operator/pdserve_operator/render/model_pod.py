"""The pod of a prefill or decode replica."""

from pdserve_operator.api import Defaults, PDDeployment, RoleSpec
from pdserve_operator.api.names import (
    CACHE_READY_GATE,
    GPU_RESOURCE,
    MODEL_MOUNT,
    RUNTIME_CONTAINER,
    TRANSFER_GATE,
)
from pdserve_operator.api.spec import ModelSpec
from pdserve_operator.objects import Object
from pdserve_operator.render.base_pod import SCRATCH, base_container, base_pod
from pdserve_operator.render.config import pod_config
from pdserve_runtime.contract import (
    CPU_REQUEST_ENV,
    POD_IP_ENV,
    SUPERVISOR_COMMAND,
    TRANSFER_PORT,
    Role,
)

MODEL_CACHE_MOUNT = "/model-cache"


def model_pod(deployment: PDDeployment, role: Role, defaults: Defaults) -> Object:
    spec, role_spec = deployment.spec, deployment.spec.role(role)
    chart_image = defaults.runtime_gpu_image if role_spec.gpus else defaults.runtime_image
    container = base_container(
        name=RUNTIME_CONTAINER,
        image=spec.image or chart_image,
        command=SUPERVISOR_COMMAND,
        config=pod_config(deployment, role),
        defaults=defaults,
    )
    container["ports"].append({"name": "transfer", "containerPort": TRANSFER_PORT})
    container["env"] += [
        {"name": POD_IP_ENV, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": CPU_REQUEST_ENV, "valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}},
    ]
    container |= _without_empty({"args": list(role_spec.args), "resources": _resources(role_spec)})

    pod = base_pod(container, spec, defaults)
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
    if spec.model.volume is not None:
        _mount(pod, "model", spec.model.volume, MODEL_MOUNT, read_only=True)
    if any(not source.startswith("/") for source in spec.weight_sources):
        _add_hub_access(pod, spec.model, defaults)
    return pod


def _resources(role: RoleSpec) -> Object:
    gpus = {GPU_RESOURCE: str(role.gpus)} if role.gpus else {}
    return _without_empty(
        {"requests": role.resources.requests | gpus, "limits": role.resources.limits | gpus}
    )


def _add_hub_access(pod: Object, model: ModelSpec, defaults: Defaults) -> None:
    env = pod["containers"][0]["env"]
    env.append({"name": "HF_HOME", "value": f"{SCRATCH}/huggingface"})
    if model.token_secret:
        source = {"secretKeyRef": model.token_secret.model_dump()}
        env.append({"name": "HF_TOKEN", "valueFrom": source})
    if defaults.model_cache_offline:
        env.append({"name": "HF_HUB_OFFLINE", "value": "1"})
    if volume := defaults.model_cache_volume:
        env.append({"name": "HF_HUB_CACHE", "value": MODEL_CACHE_MOUNT})
        _mount(
            pod, "model-cache", volume, MODEL_CACHE_MOUNT, read_only=defaults.model_cache_offline
        )


def _mount(pod: Object, name: str, source: Object, path: str, *, read_only: bool) -> None:
    pod["volumes"].append(source | {"name": name})
    mount = {"name": name, "mountPath": path, "readOnly": read_only}
    pod["containers"][0]["volumeMounts"].append(mount)


def _without_empty(fields: Object) -> Object:
    return {name: value for name, value in fields.items() if value}

"""A model pod of the builtin engine: one container, whose first process is the supervisor."""

from pdserve_operator.api import Defaults, PDDeployment
from pdserve_operator.api.names import RUNTIME_CONTAINER
from pdserve_operator.objects import Object
from pdserve_operator.render.base_pod import POD_IP, base_container, base_pod
from pdserve_operator.render.config import pod_config
from pdserve_operator.render.weights import add_weights
from pdserve_runtime.contract import (
    CPU_REQUEST_ENV,
    PRE_STOP_COMMAND,
    SUPERVISOR_COMMAND,
    TRANSFER_PORT,
    Role,
)


def builtin_pod(deployment: PDDeployment, role: Role, defaults: Defaults) -> Object:
    spec = deployment.spec
    chart_image = defaults.runtime_gpu_image if spec.role(role).gpus else defaults.runtime_image
    container = base_container(
        name=RUNTIME_CONTAINER,
        image=spec.image or chart_image,
        command=SUPERVISOR_COMMAND,
        config=pod_config(deployment, role),
        defaults=defaults,
    )
    container["lifecycle"] = {"preStop": {"exec": {"command": list(PRE_STOP_COMMAND)}}}
    container["ports"].append({"name": "transfer", "containerPort": TRANSFER_PORT})
    container["env"] += [
        POD_IP,
        {"name": CPU_REQUEST_ENV, "valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}},
    ]
    pod = base_pod(container, spec, defaults)
    add_weights(pod, spec, defaults, downloader=container)
    return pod

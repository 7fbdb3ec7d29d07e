"""A model pod of the builtin engine: one container, whose first process is the supervisor."""

from pdserve_operator.api import Defaults, Spec
from pdserve_operator.api.names import RUNTIME_CONTAINER
from pdserve_operator.objects import Object
from pdserve_operator.render.base_pod import POD_IP, base_container, base_pod, our_ports, probes
from pdserve_operator.render.engines.base import EnginePods
from pdserve_operator.render.weights import add_weights
from pdserve_runtime.contract import (
    CPU_REQUEST_ENV,
    PRE_STOP_COMMAND,
    SUPERVISOR_COMMAND,
    TRANSFER_PORT,
    PodConfig,
)


def _pod(spec: Spec, config: PodConfig, defaults: Defaults) -> Object:
    image = _runtime_image(spec, defaults)
    container = base_container(RUNTIME_CONTAINER, image, SUPERVISOR_COMMAND, config, defaults)
    container |= probes(spec.startup_timeout_seconds)
    container["lifecycle"] = {"preStop": {"exec": {"command": list(PRE_STOP_COMMAND)}}}
    container["ports"] = [*our_ports(), {"name": "transfer", "containerPort": TRANSFER_PORT}]
    container["env"] += [
        POD_IP,
        {"name": CPU_REQUEST_ENV, "valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}},
    ]
    pod = base_pod(container, spec, defaults)
    add_weights(pod, spec, defaults, downloader=container)
    return pod


def _runtime_image(spec: Spec, defaults: Defaults) -> str:
    """Prefill pods run only on the same kind of device as decode pods."""
    chart_image = defaults.runtime_gpu_image if spec.decode.gpus else defaults.runtime_image
    return spec.image or chart_image


PODS = EnginePods(_pod, _runtime_image)

"""The containers that pdserve adds beside a stock engine's own."""

from collections.abc import Sequence

from pdserve_operator.api import Defaults
from pdserve_operator.api.names import SUPERVISOR_CONTAINER
from pdserve_operator.objects import Object
from pdserve_operator.render.base_pod import (
    POD_IP,
    base_container,
    liveness_probe,
    our_ports,
)
from pdserve_runtime.contract import (
    SUPERVISOR_COMMAND,
    PodConfig,
)

SHARED_MEMORY = {"name": "shm", "mountPath": "/dev/shm"}


def sidecar_container(config: PodConfig, defaults: Defaults) -> Object:
    container = helper_container(SUPERVISOR_CONTAINER, SUPERVISOR_COMMAND, config, defaults)
    container["env"].append(POD_IP)
    container["volumeMounts"].append(SHARED_MEMORY)
    return container | {
        "restartPolicy": "Always",
        "ports": our_ports(),
        # /livez speaks for FastDeploy, so only silence can say that the supervisor itself hangs.
        "livenessProbe": liveness_probe("/status"),
    }


def helper_container(
    name: str, command: Sequence[str], config: PodConfig, defaults: Defaults
) -> Object:
    container = base_container(
        name=name, image=defaults.router_image, command=command, config=config, defaults=defaults
    )
    for field in ("ports", "readinessProbe", "livenessProbe"):
        del container[field]
    return container | {"resources": {"requests": {"cpu": "50m", "memory": "128Mi"}}}

"""A model pod of the fastdeploy engine: the user's image, with our supervisor as a sidecar."""

from collections.abc import Sequence

from pdserve_operator.api import Defaults, PDDeployment
from pdserve_operator.api.names import FETCH_CONTAINER, RUNTIME_CONTAINER, SUPERVISOR_CONTAINER
from pdserve_operator.objects import Object
from pdserve_operator.render.base_pod import (
    POD_IP,
    SCRATCH,
    base_container,
    base_pod,
    literal,
    liveness_probe,
    our_ports,
)
from pdserve_operator.render.fastdeploy_command import fastdeploy_command, fastdeploy_config
from pdserve_operator.render.weights import add_weights, needs_hub
from pdserve_runtime.contract import (
    DRAIN_ROUTE,
    FETCH_COMMAND,
    HTTP_PORT,
    SUPERVISOR_COMMAND,
    PodConfig,
    Role,
)

_USER = 65532  # of our own images. The stock image names none, and would run as root
_SHARED_MEMORY = {"name": "shm", "mountPath": "/dev/shm"}
# Not an httpGet hook, since then anything that reaches the pod could drain it.
_ASK_TO_DRAIN = (
    f"import http.client as h; c = h.HTTPConnection('127.0.0.1', {HTTP_PORT});"
    f" c.request('POST', '{DRAIN_ROUTE}'); c.getresponse()"
)


def fastdeploy_pod(deployment: PDDeployment, role: Role, defaults: Defaults) -> Object:
    spec, config = deployment.spec, fastdeploy_config(deployment, role)
    assert spec.image is not None
    fetch = _helper(FETCH_CONTAINER, FETCH_COMMAND, config, defaults)
    pod = base_pod(_fastdeploy(spec.image, config, defaults), spec, defaults)
    pod["initContainers"] = [*([fetch] if needs_hub(spec) else []), _sidecar(config, defaults)]
    # The supervisor reads FastDeploy's signal, which has mode 0600, and watches its processes.
    pod["shareProcessNamespace"] = True
    pod["securityContext"] |= {"runAsUser": _USER, "runAsGroup": _USER}
    pod["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
    add_weights(pod, spec, defaults, downloader=fetch)
    return pod


def _fastdeploy(image: str, config: PodConfig, defaults: Defaults) -> Object:
    """Sidecars are signalled last and restarted alone, so the probes and the hook belong here."""
    assert config.fastdeploy is not None
    command = [literal(word) for word in fastdeploy_command(config)]
    container = base_container(
        name=RUNTIME_CONTAINER, image=image, command=command, config=config, defaults=defaults
    )
    # With no USER, a library that wants a name would look the uid up, and not find it.
    env = {"HOME": SCRATCH, "USER": "pdserve", "FD_LOG_DIR": config.fastdeploy.log_folder}
    container["env"] = [{"name": name, "value": value} for name, value in env.items()]
    container["workingDir"] = SCRATCH
    container["ports"] = [{"name": "metrics", "containerPort": config.fastdeploy.ports.metrics}]
    container["volumeMounts"].append(_SHARED_MEMORY)
    container["securityContext"]["readOnlyRootFilesystem"] = False  # not ours to promise
    hook = {"exec": {"command": ["python", "-I", "-S", "-c", _ASK_TO_DRAIN]}}
    return container | {"lifecycle": {"preStop": hook}}


def _sidecar(config: PodConfig, defaults: Defaults) -> Object:
    container = _helper(SUPERVISOR_CONTAINER, SUPERVISOR_COMMAND, config, defaults)
    container["env"].append(POD_IP)
    container["volumeMounts"].append(_SHARED_MEMORY)
    return container | {
        "restartPolicy": "Always",
        "ports": our_ports(),
        # /livez speaks for FastDeploy, so only silence can say that the supervisor itself hangs.
        "livenessProbe": liveness_probe("/status"),
    }


def _helper(name: str, command: Sequence[str], config: PodConfig, defaults: Defaults) -> Object:
    container = base_container(
        name=name, image=defaults.router_image, command=command, config=config, defaults=defaults
    )
    for field in ("ports", "readinessProbe", "livenessProbe"):
        del container[field]
    return container | {"resources": {"requests": {"cpu": "50m", "memory": "128Mi"}}}

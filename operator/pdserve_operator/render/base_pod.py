"""What model pods and router pods share. It passes the `restricted` Pod Security level."""

from collections.abc import Sequence

from pdserve_operator.api import Defaults, Spec
from pdserve_operator.objects import Object
from pdserve_runtime.contract import (
    ADMIN_PORT,
    CONFIG_ENV,
    HTTP_PORT,
    HTTP_PORT_NAME,
    POD_IP_ENV,
    READY_HOLD_SECONDS,
    PodConfig,
    RouterConfig,
)

SCRATCH = "/tmp"
POD_IP = {"name": POD_IP_ENV, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
_STOP_SECONDS = 20  # around the drain: a preStop wait before it, and an orderly exit after


def literal(text: str) -> str:
    """The kubelet expands $(NAME) in a value or a command, and turns $$ into $."""
    return text.replace("$", "$$")


def our_ports() -> list[Object]:
    return [
        {"name": HTTP_PORT_NAME, "containerPort": HTTP_PORT},
        {"name": "admin", "containerPort": ADMIN_PORT},
    ]


def liveness_probe(path: str) -> Object:
    return {
        "httpGet": {"path": path, "port": HTTP_PORT},
        "periodSeconds": 5,
        "timeoutSeconds": 5,
        "failureThreshold": 6,
        "terminationGracePeriodSeconds": 2,  # a frozen process would sit out the whole drain
    }


def base_container(
    *,
    name: str,
    image: str,
    command: Sequence[str],
    config: PodConfig | RouterConfig,
    defaults: Defaults,
) -> Object:
    config_text = literal(config.model_dump_json())
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": defaults.image_pull_policy,
        "command": list(command),
        "env": [{"name": CONFIG_ENV, "value": config_text}, {"name": "HOME", "value": SCRATCH}],
        "ports": our_ports(),
        "volumeMounts": [{"name": "scratch", "mountPath": SCRATCH}],
        # No startup probe: it would hold back the readiness probe, and /livez answers early.
        "readinessProbe": {
            "httpGet": {"path": "/readyz", "port": HTTP_PORT},
            "periodSeconds": 1,
            "timeoutSeconds": READY_HOLD_SECONDS + 1,
            "failureThreshold": 1,
        },
        "livenessProbe": liveness_probe("/livez"),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def base_pod(container: Object, spec: Spec, defaults: Defaults) -> Object:
    pod: Object = {
        "containers": [container],
        "volumes": [{"name": "scratch", "emptyDir": {}}],
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "terminationGracePeriodSeconds": spec.drain_timeout_seconds + _STOP_SECONDS,
        "enableServiceLinks": False,  # a Service named "pdserve" would set PDSERVE_* variables
    }
    if defaults.image_pull_secrets:
        pod["imagePullSecrets"] = [{"name": name} for name in defaults.image_pull_secrets]
    return pod

"""The Service that clients call, and the headless ones through which the router finds pods."""

from pdserve_operator.api import PDDeployment
from pdserve_operator.api.names import MODEL_ROLES, PodRole
from pdserve_operator.objects import Object
from pdserve_operator.render.metadata import child_metadata, role_labels, role_name
from pdserve_runtime.contract import HTTP_PORT, HTTP_PORT_NAME


def services(deployment: PDDeployment) -> list[Object]:
    wanted = deployment.spec.router.service
    front = _service(deployment, deployment.metadata.name, "router", type=wanted.type)
    if wanted.annotations:
        front["metadata"]["annotations"] = dict(wanted.annotations)
    headless = [
        _service(deployment, role_name(deployment, role), role, type="ClusterIP", clusterIP="None")
        for role in MODEL_ROLES
    ]
    return [*headless, front]


def _service(deployment: PDDeployment, name: str, role: PodRole, **fields: str) -> Object:
    labels = role_labels(deployment, role)
    port = {"name": HTTP_PORT_NAME, "port": HTTP_PORT, "targetPort": HTTP_PORT, "protocol": "TCP"}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": child_metadata(deployment, name, labels),
        # Stated, though it is the default, so that an edit which bypasses the gates is undone.
        "spec": {**fields, "selector": labels, "ports": [port], "publishNotReadyAddresses": False},
    }

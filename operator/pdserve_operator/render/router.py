"""The router's pod, and its one right: to follow EndpointSlices in its namespace."""

from functools import partial

from pdserve_operator.api import Defaults, PDDeployment
from pdserve_operator.api.names import ROUTER_CONTAINER
from pdserve_operator.objects import Object
from pdserve_operator.render.base_pod import (
    SMALL_REQUESTS,
    base_container,
    base_pod,
    our_ports,
    probes,
)
from pdserve_operator.render.config import router_config
from pdserve_operator.render.keys import add_api_keys, add_pod_key
from pdserve_operator.render.merge import overlay_pod
from pdserve_operator.render.metadata import child, role_labels, role_name
from pdserve_runtime.contract import ROUTER_COMMAND

_RBAC = "rbac.authorization.k8s.io"
# kube-proxy still sends new connections for a moment after a pod is told to stop.
_UNLISTING_SECONDS = 5
_START_SECONDS = 1800  # fixed, so that an edit to startupTimeoutSeconds replaces no router


def router_pod(deployment: PDDeployment, defaults: Defaults) -> Object:
    image, config = defaults.router_image, router_config(deployment)
    container = base_container(ROUTER_CONTAINER, image, ROUTER_COMMAND, config, defaults)
    container |= {"ports": our_ports()} | probes(_START_SECONDS)
    resources = deployment.spec.router.resources.model_dump(exclude_defaults=True)
    container["resources"] = resources or {"requests": SMALL_REQUESTS}
    container["lifecycle"] = {"preStop": {"exec": {"command": ["sleep", str(_UNLISTING_SECONDS)]}}}
    pod = base_pod(container, deployment.spec, defaults)
    add_pod_key(pod, container, deployment)
    add_api_keys(pod, container, deployment)
    pod["serviceAccountName"] = role_name(deployment, "router")
    return overlay_pod(
        pod, deployment.spec.router.pod_template.spec, "spec.router.podTemplate.spec"
    )


def router_access(deployment: PDDeployment) -> list[Object]:
    name = role_name(deployment, "router")
    header = partial(child, deployment, name=name, labels=role_labels(deployment, "router"))
    rule = {
        "apiGroups": ["discovery.k8s.io"],
        "resources": ["endpointslices"],
        "verbs": ["list", "watch"],
    }
    account = {"kind": "ServiceAccount", "name": name, "namespace": deployment.metadata.namespace}
    binding = {"roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": name}, "subjects": [account]}
    return [
        header("ServiceAccount"),
        header("Role") | {"rules": [rule]},
        header("RoleBinding") | binding,
    ]

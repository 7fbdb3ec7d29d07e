"""Names that live objects carry. Changing one strands the objects that already exist."""

from typing import Literal

from pdserve_runtime.contract import Role

GROUP = "pdserve.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "PDDeployment"
PLURAL = "pddeployments"

DEPLOYMENT_LABEL = f"{GROUP}/deployment"
ROLE_LABEL = f"{GROUP}/role"
REVISION_LABEL = f"{GROUP}/revision"
TEMPLATE_LABEL = f"{GROUP}/template"  # tells apart the ReplicaSets of one role and revision
DEFAULTS_ANNOTATION = f"{GROUP}/defaults"
CACHE_READY_GATE = f"{GROUP}/cache-ready"

RUNTIME_CONTAINER = "runtime"
ROUTER_CONTAINER = "router"
GPU_RESOURCE = "nvidia.com/gpu"
MODEL_MOUNT = "/models"

PodRole = Role | Literal["router"]
MODEL_ROLES: tuple[Role, ...] = ("prefill", "decode")
POD_ROLES: tuple[PodRole, ...] = (*MODEL_ROLES, "router")

SERVICE_NAME_PATTERN = r"^[a-z]([-a-z0-9]*[a-z0-9])?$"
SERVICE_NAME_LENGTH = 63

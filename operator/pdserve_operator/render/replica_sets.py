"""One ReplicaSet per role and template."""

from pdserve_operator.api import Defaults, PDDeployment
from pdserve_operator.api.names import DEFAULTS_ANNOTATION, REVISION_LABEL, TEMPLATE_LABEL, PodRole
from pdserve_operator.objects import Object
from pdserve_operator.render.engines import ENGINE_PODS
from pdserve_operator.render.hashes import revision, template_hash
from pdserve_operator.render.merge import (
    overlay_pod,
)
from pdserve_operator.render.metadata import child_metadata, role_labels, role_name
from pdserve_operator.render.model_pod import model_pod
from pdserve_operator.render.router import router_pod


def replica_set(deployment: PDDeployment, role: PodRole, defaults: Defaults) -> Object:
    spec = deployment.spec
    template = template_hash(spec, role)
    selector = role_labels(deployment, role) | {TEMPLATE_LABEL: template}
    labels = selector | {REVISION_LABEL: revision(spec)}
    if role == "router":
        pod, overlay = router_pod(deployment, defaults), spec.router.pod_template
    else:
        pod, overlay = model_pod(deployment, role, defaults), spec.role(role).pod_template

    path = f"spec.{role}.podTemplate.spec"
    merged = overlay_pod(pod, overlay.spec, path)
    if role != "router":
        ENGINE_PODS[spec.engine].protect(pod, merged, path)
    pod_metadata = overlay.metadata.model_dump(exclude_defaults=True)
    pod_metadata["labels"] = overlay.metadata.labels | labels
    metadata = child_metadata(deployment, f"{role_name(deployment, role)}-{template}", labels)
    metadata["annotations"] = {DEFAULTS_ANNOTATION: defaults.model_dump_json()}
    return {
        "apiVersion": "apps/v1",
        "kind": "ReplicaSet",
        "metadata": metadata,
        "spec": {
            "replicas": spec.replicas(role),
            "selector": {"matchLabels": selector},
            "template": {
                "metadata": pod_metadata,
                "spec": merged,
            },
        },
    }

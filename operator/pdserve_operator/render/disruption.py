"""PodDisruptionBudgets: a node drain takes one pod of a role at a time."""

from pdserve_operator.api import PDDeployment
from pdserve_operator.api.names import PodRole
from pdserve_operator.objects import Object
from pdserve_operator.render.metadata import child_metadata, role_labels, role_name


def disruption_budget(deployment: PDDeployment, role: PodRole, overdue: int) -> Object:
    """`overdue` pods may never turn Ready, so waiting for them could block a drain for ever."""
    labels = role_labels(deployment, role)
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": child_metadata(deployment, role_name(deployment, role), labels),
        "spec": {
            "selector": {"matchLabels": labels},
            "maxUnavailable": 1 + overdue,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    }

"""Who may reach the model pods, which trust whoever can."""

from pdserve_operator.api import Defaults, PDDeployment
from pdserve_operator.api.names import DEPLOYMENT_LABEL, MODEL_ROLES, ROLE_LABEL
from pdserve_operator.objects import Object
from pdserve_operator.render.metadata import child_metadata, role_labels
from pdserve_runtime.contract import ADMIN_PORT, HTTP_PORT


def network_policies(deployment: PDDeployment, chart: Defaults) -> list[Object]:
    settings, name = chart.network_policy, deployment.metadata.name
    if not settings.enabled:
        return []
    ours = {DEPLOYMENT_LABEL: name}
    is_model_pod = {"key": ROLE_LABEL, "operator": "In", "values": list(MODEL_ROLES)}
    model_pods = {"matchLabels": ours, "matchExpressions": [is_model_pod]}
    routers = {"podSelector": {"matchLabels": role_labels(deployment, "router")}}
    ingress = [
        _admit([routers, *settings.operator, *settings.extra_clients], HTTP_PORT),
        {"from": [{"podSelector": model_pods}]},  # at any port, since NIXL picks its own
    ]
    if settings.scrapers:  # a rule with no peer would admit everyone
        ingress.append(_admit(settings.scrapers, ADMIN_PORT, "metrics"))  # the name is FastDeploy's
    return [
        {
            "apiVersion": "networking.k8s.io/v1",
            "kind": "NetworkPolicy",
            "metadata": child_metadata(deployment, name, ours),
            "spec": {"podSelector": model_pods, "policyTypes": ["Ingress"], "ingress": ingress},
        }
    ]


def _admit(peers: list[Object], *ports: int | str) -> Object:
    return {"from": peers, "ports": [{"protocol": "TCP", "port": port} for port in ports]}

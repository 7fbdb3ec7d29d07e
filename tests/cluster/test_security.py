"""Who may do what. The cluster enforces no NetworkPolicy, so its selectors are read instead."""

import pytest

from pdserve_operator.api.names import POD_KEYS_SECRET
from pdserve_operator.objects import name_of
from tests.cluster.cluster import OPERATOR
from tests.cluster.workspace import NO_PODS, tiny_manifest

AS_OPERATOR = "--as=system:serviceaccount:pdserve-system:pdserve-operator"


def query(selector):
    terms = [f"{key}={value}" for key, value in selector.get("matchLabels", {}).items()]
    for term in selector.get("matchExpressions", []):
        terms.append(f"{term['key']} {term['operator'].lower()} ({','.join(term['values'])})")
    return ",".join(terms)


def selected(space, peer):
    """The names of the pods that a NetworkPolicy peer selects, as the API server matches them."""
    if "ipBlock" in peer:  # hack/dev-values.yaml admits the node
        return set()
    find, namespaces = space.cluster.find, [space.namespace]
    if "namespaceSelector" in peer:
        namespaces = map(
            name_of, find("namespaces", labelSelector=query(peer["namespaceSelector"]))
        )
    pods = query(peer.get("podSelector", {}))
    return names(pod for name in namespaces for pod in find("pods", name, labelSelector=pods))


def names(pods):
    return {name_of(pod) for pod in pods}


def test_the_policy_admits_only_routers_peers_the_operator_and_scrapers(cluster, space):
    pending = {"podTemplate": {"spec": {"nodeSelector": {"pool": "none"}}}}
    neighbour = space.sibling("neighbour")
    cluster.kubectl("create", "namespace", "monitoring")
    try:
        for one in (space, neighbour):
            one.apply(tiny_manifest(one.name, prefill=pending, decode=pending, router=pending))
            for role in ("prefill", "decode", "router"):
                one.wait_pod(role)
        cluster.kubectl("run", "scraper", "--namespace=monitoring", "--image=localhost/none")
        (policy,) = (found["spec"] for found in space.children("networkpolicies"))

        def admitted(port):
            return {
                name
                for rule in policy["ingress"]
                if port in [one["port"] for one in rule.get("ports", [{"port": port}])]
                for peer in rule["from"]
                for name in selected(space, peer)
            }

        peers = names(space.pods("prefill") + space.pods("decode"))
        operators = names(cluster.find("pods", "pdserve-system"))
        assert policy["policyTypes"] == ["Ingress"] and selected(space, policy) == peers
        assert admitted(8000) == peers | names(space.pods("router")) | operators
        assert admitted(8001) == admitted(8184) == peers
        assert admitted(8002) == admitted("metrics") == peers | {"scraper"}
    finally:
        cluster.kubectl("delete", "namespace", "monitoring", "--wait=false")


def test_the_operators_pods_pass_the_restricted_level(cluster):
    """Model pods and routers need no such test, since the tests' namespaces enforce the level."""
    level = "pod-security.kubernetes.io/enforce=restricted"
    result = cluster.kubectl("label", "--dry-run=server", "namespace/pdserve-system", level)
    assert not result.stderr


def test_the_operator_image_has_no_paddle(cluster):
    code = "import importlib.util as u; print(u.find_spec('paddle'), bool(u.find_spec('kopf')))"
    assert cluster.kubectl("exec", *OPERATOR, "--", "python", "-c", code).stdout == "None True\n"


def test_what_the_operator_and_the_router_are_refused(space):
    space.apply(tiny_manifest(**NO_PODS))
    space.wait_reason("ScaledToZero")
    as_router = f"--as=system:serviceaccount:{space.namespace}:chat-router"
    both = [
        "get secrets",
        "get secret/any",
        "create secret generic any",
        "patch secret/any --patch={}",
        "get configmaps",
        "get nodes",
        "run any --image=localhost/none",
        "delete pod/any",
        "create token default",
        'patch pd/chat --type=merge --patch={"spec":{}}',
        "create role reader --verb=get --resource=secrets",
        "create rolebinding admin --clusterrole=admin --user=any",
        "create clusterrolebinding any --clusterrole=view --user=any",
    ]
    router_only = [
        "get pods",
        "get pd",
        f"get secret/{POD_KEYS_SECRET}",
        "get endpointslices --namespace=default",
    ]
    for who, attempts in ((AS_OPERATOR, both), (as_router, both + router_only)):
        for attempt in attempts:
            result = space.kubectl(who, *attempt.split(), check=False)
            assert "forbidden" in result.stderr.lower(), (who, attempt, result.stderr)


@pytest.mark.parametrize("service", [{"type": "NodePort"}, {"annotations": {"a": "b"}}])
def test_an_author_gets_no_service_that_they_could_not_create(space, service):
    rights = ("--verb=get,create,patch", "--resource=pddeployments")
    space.kubectl("create", "role", "author", *rights)
    space.kubectl("create", "rolebinding", "author", "--role=author", "--user=author")

    def apply(*who, **spec):
        manifest = tiny_manifest(**NO_PODS | spec)
        return space.kubectl("apply", "--filename=-", *who, stdin=manifest, check=False).stderr

    try:
        exposed = {"replicas": 0, "service": service}
        refusal = "need the right to create Services"
        assert refusal in apply("--as=author", router=exposed)
        assert not apply("--as=author")
        assert refusal in apply("--as=author", router=exposed)
        assert not apply(router=exposed)
        assert not apply("--as=author", router=exposed, drainTimeoutSeconds=1)
    finally:
        space.kubectl("delete", "rolebinding/author")

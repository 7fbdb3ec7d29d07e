"""The cluster that `hack/cluster run` points at: kubectl for acting, raw reads for waiting."""

import json
import os
import re
import subprocess
from collections import Counter
from contextlib import contextmanager

import requests
from kubernetes import config
from kubernetes.client import Configuration

from tests.support import waiting

OPERATOR = ("deployment/pdserve-operator", "--namespace=pdserve-system")
_PREFIXES = {
    "pddeployments": "/apis/pdserve.dev/v1alpha1",
    "pdscalers": "/apis/pdserve.dev/v1alpha1",
    "poddisruptionbudgets": "/apis/policy/v1",
    "networkpolicies": "/apis/networking.k8s.io/v1",
    "leases": "/apis/coordination.k8s.io/v1",
    "replicasets": "/apis/apps/v1",
    "endpointslices": "/apis/discovery.k8s.io/v1",
    "customresourcedefinitions": "/apis/apiextensions.k8s.io/v1",
    "roles": "/apis/rbac.authorization.k8s.io/v1",
    "rolebindings": "/apis/rbac.authorization.k8s.io/v1",
}


def wait_for(what, check, seconds=90):
    """Polls gently, since each check is a request to the API server."""
    return waiting.wait_for(check, what, seconds, every=0.1)


def direct_session():
    session = requests.Session()
    session.trust_env = False  # a proxy cannot reach the cluster's addresses
    return session


class Cluster:
    def __init__(self):
        # Otherwise KUBECONFIG may name a cluster that someone cares about.
        if "PDSERVE_SHARED_DIR" not in os.environ:
            raise RuntimeError("run this through `hack/cluster run`, after `make up`")
        settings = Configuration()
        config.load_kube_config(client_configuration=settings)
        self.server = settings.host
        self._session = direct_session()
        self._session.verify = settings.ssl_ca_cert
        self._session.cert = (settings.cert_file, settings.key_file)

    def request(self, path, method="GET", **options):
        answer = self._session.request(method, self.server + path, timeout=60, **options)
        answer.raise_for_status()
        return answer

    def find(self, plural, namespace=None, **query):
        scope = f"/namespaces/{namespace}" if namespace else ""
        path = f"{_PREFIXES.get(plural, '/api/v1')}{scope}/{plural}"
        return self.request(path, params=query).json()["items"]

    def kubectl(self, *arguments, stdin=None, check=True):
        result = subprocess.run(
            ["kubectl", *map(str, arguments)],
            input=stdin and json.dumps(stdin),
            capture_output=True,
            text=True,
            timeout=240,
        )
        if check and result.returncode:
            raise RuntimeError(f"kubectl {' '.join(map(str, arguments))}: {result.stderr}")
        return result

    @property
    def node_address(self):
        (node,) = self.find("nodes")
        return next(a["address"] for a in node["status"]["addresses"] if a["type"] == "InternalIP")

    def leader(self):
        """The name of the operator's pod that holds the Lease."""
        leases = self.find("leases", "pdserve-system")
        return leases and leases[0]["spec"].get("holderIdentity", "").partition("_")[0]

    def helm(self, *arguments, namespace="pdserve-system"):
        command = ["helm", *map(str, arguments), f"--namespace={namespace}"]
        subprocess.run(command, check=True, timeout=180)

    def requests_made(self):
        """The API server's own count of requests, by verb and resource."""
        counts = Counter()
        metrics = self.request("/metrics").text
        for labels, count in re.findall(r"^apiserver_request_total\{(.*)\} (\S+)$", metrics, re.M):
            label = dict(re.findall(r'(\w+)="([^"]*)"', labels))
            counts[label["verb"], f"{label['resource']}/{label['subresource']}"] += float(count)
        return counts

    @contextmanager
    def operator_stopped(self):
        self.kubectl("scale", *OPERATOR, "--replicas=0")
        try:
            wait_for("the operator to stop", lambda: not self.find("pods", "pdserve-system"))
            yield
        finally:
            self.kubectl("scale", *OPERATOR, "--replicas=2")
            self.kubectl("rollout", "status", *OPERATOR)
            wait_for("a leader", self.leader)

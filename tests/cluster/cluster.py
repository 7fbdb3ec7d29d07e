"""The cluster that `hack/cluster run` points at: kubectl for acting, raw reads for waiting."""

import json
import os
import subprocess
from contextlib import contextmanager

import requests
from kubernetes import config
from kubernetes.client import Configuration

from tests.support import waiting

OPERATOR = ("deployment/pdserve-operator", "--namespace=pdserve-system")
_PREFIXES = {
    "pddeployments": "/apis/pdserve.dev/v1alpha1",
    "replicasets": "/apis/apps/v1",
    "endpointslices": "/apis/discovery.k8s.io/v1",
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
        self._server = settings.host
        self._session = direct_session()
        self._session.verify = settings.ssl_ca_cert
        self._session.cert = (settings.cert_file, settings.key_file)

    def request(self, path, **options):
        answer = self._session.get(self._server + path, timeout=60, **options)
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
            timeout=120,
        )
        if check and result.returncode:
            raise RuntimeError(f"kubectl {' '.join(map(str, arguments))}: {result.stderr}")
        return result

    @contextmanager
    def operator_stopped(self):
        self.kubectl("scale", *OPERATOR, "--replicas=0")
        try:
            wait_for("the operator to stop", lambda: not self.find("pods", "pdserve-system"))
            yield
        finally:
            self.kubectl("scale", *OPERATOR, "--replicas=1")
            self.kubectl("rollout", "status", *OPERATOR)

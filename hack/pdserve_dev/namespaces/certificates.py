"""A throw-away certificate authority, and an identity and a kubeconfig for each component."""

from pathlib import Path

import yaml

from pdserve_dev import commands, paths
from pdserve_dev.namespaces import layout, programs

CA = layout.PKI / "ca.crt"
SERVICE_ACCOUNT_KEY = layout.PKI / "service-accounts.key"

_API_NAMES = (
    *(f"IP:{address}" for address in ("127.0.0.1", layout.NODE_IP, layout.API_SERVICE_IP)),
    *("DNS:kubernetes.default.svc", "DNS:kubernetes.default.svc.cluster.local"),
)
_SUBJECTS = {
    "admin": "/O=system:masters/CN=admin",
    "kube-apiserver": "/CN=kube-apiserver",
    "kube-controller-manager": "/CN=system:kube-controller-manager",
    "kube-scheduler": "/CN=system:kube-scheduler",
    "kube-proxy": "/CN=system:kube-proxy",
    "kubelet": f"/O=system:nodes/CN=system:node:{layout.NODE_NAME}",
}
_SERVER_NAMES = {"kube-apiserver": ",".join(_API_NAMES), "kubelet": f"IP:{layout.NODE_IP}"}


def certificate(name: str) -> Path:
    return layout.PKI / f"{name}.crt"


def key(name: str) -> Path:
    return layout.PKI / f"{name}.key"


def kubeconfig(name: str) -> Path:
    return paths.KUBECONFIG if name == "admin" else layout.PKI / f"{name}.kubeconfig"


def issue_all() -> None:
    layout.PKI.mkdir()
    # Python 3.13 refuses an authority that states no key usage.
    _issue("ca", "/CN=pdserve-dev", "-addext", "keyUsage=critical,keyCertSign")
    _openssl("ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", SERVICE_ACCOUNT_KEY)
    for name, subject in _SUBJECTS.items():
        flags: list[str | Path] = ["-CA", CA, "-CAkey", key("ca")]
        flags += ["-addext", "basicConstraints=CA:FALSE"]
        if name in _SERVER_NAMES:
            flags += ["-addext", f"subjectAltName={_SERVER_NAMES[name]}"]
        _issue(name, subject, *flags)
        _write_kubeconfig(name)


def _issue(name: str, subject: str, *flags: str | Path) -> None:
    _openssl(
        *("req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"),
        *("-days", "365", "-subj", subject, "-keyout", key(name), "-out", certificate(name)),
        *flags,
    )


def _openssl(*arguments: str | Path) -> None:
    commands.output(["openssl", *arguments], env=programs.environment())


def _write_kubeconfig(name: str) -> None:
    server = {"server": "https://127.0.0.1:6443", "certificate-authority": str(CA)}
    user = {"client-certificate": str(certificate(name)), "client-key": str(key(name))}
    context = {"cluster": "pdserve", "user": name, "namespace": "default"}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "pdserve",
        "clusters": [{"name": "pdserve", "cluster": server}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": "pdserve", "context": context}],
    }
    kubeconfig(name).touch(mode=0o600)
    kubeconfig(name).write_text(yaml.safe_dump(config))

"""How pods get their keys: as files, which the kubelet keeps equal to their Secrets."""

from pdserve_operator.api import PDDeployment
from pdserve_operator.api.names import POD_KEYS_SECRET
from pdserve_operator.objects import Object

POD_KEY_FILE = "/etc/pdserve/pod-key/key"
API_KEY_FILE = "/etc/pdserve/api-keys/keys"


def add_pod_key(pod: Object, container: Object, deployment: PDDeployment) -> None:
    _mount(pod, container, POD_KEY_FILE, deployment.metadata.name, secretName=POD_KEYS_SECRET)


def add_api_keys(pod: Object, container: Object, deployment: PDDeployment) -> None:
    if secret := deployment.spec.router.api_key_secret:
        # Without `optional`, the kubelet would keep the last keys of a Secret that is deleted.
        _mount(pod, container, API_KEY_FILE, secret.key, secretName=secret.name, optional=True)


def has_pod_key(template: Object) -> bool:
    volumes = template["spec"].get("volumes", [])
    return any(volume.get("secret", {}).get("secretName") == POD_KEYS_SECRET for volume in volumes)


def _mount(pod: Object, container: Object, file: str, entry: str, **secret: object) -> None:
    folder, _, name = file.rpartition("/")
    volume = "pdserve-" + folder.rpartition("/")[2]
    source = secret | {"items": [{"key": entry, "path": name}]}
    pod["volumes"].append({"name": volume, "secret": source})
    container["volumeMounts"].append({"name": volume, "mountPath": folder, "readOnly": True})

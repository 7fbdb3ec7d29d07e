"""How a model pod's containers get at the weights."""

from pdserve_operator.api import Defaults, Spec
from pdserve_operator.api.names import COMMITS_ANNOTATION, MODEL_MOUNT
from pdserve_operator.objects import Object
from pdserve_operator.render.base_pod import SCRATCH
from pdserve_runtime.contract import COMMITS_ENV, is_hub_id

MODEL_CACHE_MOUNT = "/model-cache"


def needs_hub(spec: Spec) -> bool:
    return any(map(is_hub_id, spec.weight_sources))


def add_weights(pod: Object, spec: Spec, defaults: Defaults, *, downloader: Object) -> None:
    """Mounts the weights in every container. Only `downloader` gets the Hub's token."""
    if spec.model.volume is not None:
        _mount(pod, "model", spec.model.volume, MODEL_MOUNT, read_only=True)
    if not needs_hub(spec):
        return
    env = downloader["env"]
    env.append({"name": "HF_HOME", "value": f"{SCRATCH}/huggingface"})
    # The kubelet reads the annotation anew at each start of the container.
    commits = {"fieldRef": {"fieldPath": f"metadata.annotations['{COMMITS_ANNOTATION}']"}}
    env.append({"name": COMMITS_ENV, "valueFrom": commits})
    if spec.model.token_secret:
        source = {"secretKeyRef": spec.model.token_secret.model_dump()}
        env.append({"name": "HF_TOKEN", "valueFrom": source})
    if defaults.model_cache_offline:
        env.append({"name": "HF_HUB_OFFLINE", "value": "1"})
    if volume := defaults.model_cache_volume:
        env.append({"name": "HF_HUB_CACHE", "value": MODEL_CACHE_MOUNT})
        _mount(
            pod, "model-cache", volume, MODEL_CACHE_MOUNT, read_only=defaults.model_cache_offline
        )


def _mount(pod: Object, name: str, source: Object, path: str, *, read_only: bool) -> None:
    pod["volumes"].append(source | {"name": name})
    for container in pod["containers"] + pod.get("initContainers", []):
        container["volumeMounts"].append({"name": name, "mountPath": path, "readOnly": read_only})

"""A model pod of the fastdeploy engine: the user's image, with our supervisor as a sidecar."""

import json

from pdserve_operator.api import Defaults, PDDeployment, Spec
from pdserve_operator.api.names import FETCH_CONTAINER, RUNTIME_CONTAINER
from pdserve_operator.objects import Object
from pdserve_operator.render.base_pod import SCRATCH, base_container, base_pod, literal
from pdserve_operator.render.config import pod_config
from pdserve_operator.render.engines.stock import SHARED_MEMORY, helper_container, sidecar_container
from pdserve_operator.render.weights import add_weights, needs_hub
from pdserve_runtime.contract import (
    DRAIN_ROUTE,
    FASTDEPLOY_BLOCK_SIZE,
    FASTDEPLOY_MODULE,
    FETCH_COMMAND,
    HTTP_PORT,
    FastDeploySettings,
    PodConfig,
    Role,
    is_hub_id,
)

_USER = 65532  # of our own images. The stock image names none, and would run as root
# Not an httpGet hook, since then anything that reaches the pod could drain it.
_ASK_TO_DRAIN = (
    f"import http.client as h; c = h.HTTPConnection('127.0.0.1', {HTTP_PORT});"
    f" c.request('POST', '{DRAIN_ROUTE}'); c.getresponse()"
)

_SHUTDOWN_SECONDS = 5  # SIGTERM comes after the drain, so no request is left to wait for


def fastdeploy_pod(deployment: PDDeployment, role: Role, defaults: Defaults) -> Object:
    spec, config = deployment.spec, fastdeploy_config(deployment, role)
    assert spec.image is not None
    fetch = helper_container(FETCH_CONTAINER, FETCH_COMMAND, config, defaults)
    pod = base_pod(_fastdeploy(spec.image, config, defaults), spec, defaults)
    pod["initContainers"] = [
        *([fetch] if needs_hub(spec) else []),
        sidecar_container(config, defaults),
    ]
    # The supervisor reads FastDeploy's signal, which has mode 0600, and watches its processes.
    pod["shareProcessNamespace"] = True
    pod["securityContext"] |= {"runAsUser": _USER, "runAsGroup": _USER}
    pod["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
    add_weights(pod, spec, defaults, downloader=fetch)
    return pod


def _fastdeploy(image: str, config: PodConfig, defaults: Defaults) -> Object:
    """Sidecars are signalled last and restarted alone, so the probes and the hook belong here."""
    assert config.fastdeploy is not None
    command = [literal(word) for word in fastdeploy_command(config)]
    container = base_container(
        name=RUNTIME_CONTAINER, image=image, command=command, config=config, defaults=defaults
    )
    # With no USER, a library that wants a name would look the uid up, and not find it.
    env = {"HOME": SCRATCH, "USER": "pdserve", "FD_LOG_DIR": config.fastdeploy.log_folder}
    container["env"] = [{"name": name, "value": value} for name, value in env.items()]
    container["workingDir"] = SCRATCH
    container["ports"] = [{"name": "metrics", "containerPort": config.fastdeploy.ports.metrics}]
    container["volumeMounts"].append(SHARED_MEMORY)
    container["securityContext"]["readOnlyRootFilesystem"] = False  # not ours to promise
    hook = {"exec": {"command": ["python", "-I", "-S", "-c", _ASK_TO_DRAIN]}}
    return container | {"lifecycle": {"preStop": hook}}


def fastdeploy_config(deployment: PDDeployment, role: Role) -> PodConfig:
    spec, config = deployment.spec, pod_config(deployment, role)
    model_folder, mtp_folder = _folder(spec.model.name, "model"), None
    if spec.speculative:
        head = spec.speculative.model
        mtp_folder = _folder(head, "mtp") if head else f"{model_folder}/mtp"  # ERNIE's layout
    settings = FastDeploySettings(
        ranks=spec.role(role).gpus,
        model_folder=model_folder,
        mtp_folder=mtp_folder,
        quantization=_quantization(spec),
        log_folder=f"{SCRATCH}/log",
    )
    cache = config.cache.model_copy(update={"block_size": FASTDEPLOY_BLOCK_SIZE})
    return config.model_copy(update={"fastdeploy": settings, "cache": cache})


def fastdeploy_command(config: PodConfig) -> list[str]:
    settings = config.fastdeploy
    assert settings is not None
    ports = settings.ports
    speculative = config.speculative and {
        "method": config.speculative.method,
        "num_speculative_tokens": config.speculative.tokens,
        "num_model_steps": config.speculative.tokens,
        "model": settings.mtp_folder,
    }
    flags = {
        "model": settings.model_folder,
        "served-model-name": config.model.served_name,
        "splitwise-role": config.role,
        # It must register somewhere. Our router finds pods by their endpoints instead.
        "router": f"127.0.0.1:{config.port}",
        # It picks a random port for each that is missing, and the signal's name moves with it.
        "port": ports.api,
        "metrics-port": ports.metrics,
        "engine-worker-queue-port": ports.engine_queue,
        "cache-queue-port": ports.cache_queue,
        "pd-comm-port": ports.connector,
        "rdma-comm-ports": ",".join(map(str, settings.rdma_ports)),
        "cache-transfer-protocol": "rdma",
        "tensor-parallel-size": settings.ranks,
        "block-size": config.cache.block_size,
        "max-model-len": config.model.max_length,
        "max-num-seqs": config.max_sequences,
        "timeout-graceful-shutdown": _SHUTDOWN_SECONDS,
        "quantization": settings.quantization and json.dumps(settings.quantization),
        "speculative-config": speculative and json.dumps(speculative),
    }
    given = [f"--{name}={value}" for name, value in flags.items() if value]
    return ["python", "-m", FASTDEPLOY_MODULE, *given]


def _folder(source: str, link: str) -> str:
    return f"{SCRATCH}/weights/{link}" if is_hub_id(source) else source


def _quantization(spec: Spec) -> dict[str, str]:
    """Only mix_quant can name a cache type, and then it must name the weights' types too."""
    dense, _, experts = (spec.model.quantization or "").partition("/")
    cache = "" if spec.cache.dtype == "auto" else spec.cache.dtype
    if not (cache or experts):
        return {"quantization": dense} if dense else {}
    mix = {
        "quantization": "mix_quant",
        "dense_quant_type": dense,
        "moe_quant_type": experts or dense,
        "kv_cache_quant_type": cache,
    }
    return {key: value for key, value in mix.items() if value}

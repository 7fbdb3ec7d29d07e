"""FastDeploy's settings and command line."""

import json
from collections.abc import Sequence

from pdserve_operator.api import Spec
from pdserve_operator.render.base_pod import SCRATCH
from pdserve_operator.render.engines.stock import StockLaunch, stock_pods, weights_folder
from pdserve_runtime.contract import PodConfig
from pdserve_runtime.contract.fastdeploy import (
    FASTDEPLOY_BLOCK_SIZE,
    FASTDEPLOY_MODULE,
    FastDeploySettings,
    names_flag,
)

_SHUTDOWN_SECONDS = 5  # SIGTERM comes after the drain, so no request is left to wait for

SAFE_VARIABLES = {
    "FD_ENGINE_TASK_QUEUE_WITH_SHM": "1",  # or its queues listen on every address
    "FD_ENABLE_INTERNAL_ADAPTER": "0",  # or it takes requests on more open ports
    "NCCL_SOCKET_IFNAME": "lo",  # or its ranks listen beyond the pod
    "GLOO_SOCKET_IFNAME": "lo",
    "FD_LOG_REQUESTS": "0",
    "DO_NOT_TRACK": "1",
    # With 1, a prefill pod waits for ever for a decode pod that is gone.
    "PREFILL_CONTINUOUS_REQUEST_DECODE_RESOURCES": "0",
}

_STORAGE = "--kvcache-storage-backend"
# Each of these turns on a cache that all clients share, since FastDeploy has no cache_salt.
SHARING_FLAGS = (
    "--enable-prefix-caching",
    _STORAGE,
    "--max-encoder-cache",
    "--max-processor-cache",
)


def fastdeploy_launch(spec: Spec, config: PodConfig) -> StockLaunch:
    model_folder, draft_folder = weights_folder(spec.model.name, "model"), None
    if spec.speculative:
        head = spec.speculative.model
        draft_folder = weights_folder(head, "mtp") if head else f"{model_folder}/mtp"  # as in ERNIE
    args = spec.role(config.role).args
    settings = FastDeploySettings(
        ranks=spec.role(config.role).gpus,
        model_folder=model_folder,
        draft_folder=draft_folder,
        quantization=_quantization(spec),
        shares_caches=any(names_flag(word, flag) for word in args for flag in SHARING_FLAGS),
        log_folder=f"{SCRATCH}/log",
    )
    cache = config.cache.model_copy(update={"block_size": FASTDEPLOY_BLOCK_SIZE})
    config = config.model_copy(update={"engine_settings": settings.model_dump(), "cache": cache})
    env = {"FD_LOG_DIR": settings.log_folder} | SAFE_VARIABLES
    command = fastdeploy_command(config, settings, args)
    return StockLaunch(config, command, env, settings.ports.metrics)


def fastdeploy_command(
    config: PodConfig, settings: FastDeploySettings, args: Sequence[str]
) -> list[str]:
    """The words that come before the role's `args`."""
    ports = settings.ports
    speculative = config.speculative and {
        "method": config.speculative.method,
        "num_speculative_tokens": config.speculative.tokens,
        "num_model_steps": config.speculative.tokens,
        "model": settings.draft_folder,
    }
    flags = {
        "model": settings.model_folder,
        "served-model-name": config.model.served_name,
        "splitwise-role": config.role,
        # FastDeploy insists on a router. It never calls it, since it first waits for its own API
        # to answer on the pod's address.
        "router": f"127.0.0.1:{config.port}",
        "host": "127.0.0.1",
        # FastDeploy picks missing ports at random, and names its signals after one of them.
        "port": ports.api,
        # A metrics port of its own would listen on every address, and show the environment.
        "metrics-port": ports.api,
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
    # FastDeploy ignores cache_salt, so its caches are off. A flag in `args` comes later, and wins.
    given += ["--max-encoder-cache=0", "--max-processor-cache=0"]
    if not any(names_flag(word, _STORAGE) for word in args):  # storage needs the prefix cache
        given.append("--no-enable-prefix-caching")
    return ["python", "-m", FASTDEPLOY_MODULE, *given]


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


PODS = stock_pods(fastdeploy_launch)

"""FastDeploy's settings and command line."""

import json

from pdserve_operator.api import Spec
from pdserve_operator.render.base_pod import SCRATCH
from pdserve_operator.render.engines.stock import StockLaunch, stock_pods, weights_folder
from pdserve_runtime.contract import PodConfig
from pdserve_runtime.contract.fastdeploy import (
    FASTDEPLOY_BLOCK_SIZE,
    FASTDEPLOY_MODULE,
    FastDeploySettings,
)

_SHUTDOWN_SECONDS = 5  # SIGTERM comes after the drain, so no request is left to wait for


def fastdeploy_launch(spec: Spec, config: PodConfig) -> StockLaunch:
    model_folder, mtp_folder = weights_folder(spec.model.name, "model"), None
    if spec.speculative:
        head = spec.speculative.model
        mtp_folder = weights_folder(head, "mtp") if head else f"{model_folder}/mtp"  # as in ERNIE
    settings = FastDeploySettings(
        ranks=spec.role(config.role).gpus,
        model_folder=model_folder,
        mtp_folder=mtp_folder,
        quantization=_quantization(spec),
        log_folder=f"{SCRATCH}/log",
    )
    cache = config.cache.model_copy(update={"block_size": FASTDEPLOY_BLOCK_SIZE})
    config = config.model_copy(update={"engine_settings": settings.model_dump(), "cache": cache})
    env = {"FD_LOG_DIR": settings.log_folder}
    return StockLaunch(config, fastdeploy_command(config, settings), env, settings.ports.metrics)


def fastdeploy_command(config: PodConfig, settings: FastDeploySettings) -> list[str]:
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
        # FastDeploy insists on a router to register with, so it is given the sidecar.
        "router": f"127.0.0.1:{config.port}",
        # FastDeploy picks missing ports at random, and names its signals after one of them.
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

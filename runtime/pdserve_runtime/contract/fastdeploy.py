"""What the operator puts on FastDeploy's command line, as far as its supervisor must know it."""

from pdserve_runtime.contract.base import Message

FASTDEPLOY_MODULE = "fastdeploy.entrypoints.openai.api_server"
FASTDEPLOY_BLOCK_SIZE = 64
FETCH_COMMAND = ("python", "-m", "pdserve_runtime.sidecar.fetch")
DISPATCH_FIELD = "disaggregate_info"
DRAIN_ROUTE = "/drain"  # POST from inside the pod; answers once no request is left
ENGINE_EXITED = "EngineExited"  # a cause to which only the kubelet can add the exit code


class FastDeployPorts(Message):
    api: int = 8180
    metrics: int = 8181
    engine_queue: int = 8182  # also the suffix of every signal's name
    cache_queue: int = 8183
    connector: int = 8184
    first_rdma: int = 8190  # and one more for each further rank


class FastDeploySettings(Message):
    ranks: int
    model_folder: str  # for a Hub id, where the download is linked
    mtp_folder: str | None = None
    quantization: dict[str, str] = {}  # the value of --quantization
    log_folder: str
    ports: FastDeployPorts = FastDeployPorts()

    @property
    def rdma_ports(self) -> list[int]:
        return [self.ports.first_rdma + rank for rank in range(self.ranks)]


class PushAddress(Message):
    """Where a FastDeploy pod's peer reaches it."""

    host: str
    connector_port: int
    rdma_ports: list[int]  # by rank

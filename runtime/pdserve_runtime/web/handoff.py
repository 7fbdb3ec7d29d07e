"""The pod protocol's in-turn shape: vLLM's `kv_transfer_params` carry a lease to decode."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

TRANSFER_FIELD = "kv_transfer_params"
LEASES_ROUTE = "/leases"


class TransferParams(msgspec.Struct):
    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_engine_id: Annotated[str, Meta(max_length=64)] | None = None
    remote_block_ids: list[Any] | None = None  # unused: a lease names its own blocks
    remote_host: Annotated[str, Meta(pattern=r"^[0-9A-Fa-f.:]{2,45}\Z")] | None = None
    remote_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    lease_name: Annotated[str, Meta(max_length=64)] | None = None
    remote_lease: Annotated[str, Meta(max_length=64)] | None = None

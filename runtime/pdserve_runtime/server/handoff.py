"""vLLM's `kv_transfer_params`, which carry a lease from prefill, by the router, to decode."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from pdserve_runtime.server.errors import ApiError
from pdserve_runtime.transfer.wire import Ticket

FIELD = "kv_transfer_params"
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


@dataclass(frozen=True)
class Handoff:
    wants_lease: bool = False
    lease_name: str | None = None  # lets a router end the lease, even if it missed the answer
    ticket: Ticket | None = None


def read_handoff(body: dict[str, Any]) -> Handoff:
    try:
        given = msgspec.convert(body.get(FIELD) or {}, TransferParams)
    except msgspec.ValidationError as error:
        raise ApiError(400, f"{FIELD}: {error}", param=FIELD) from error
    if not given.do_remote_prefill:
        return Handoff(bool(given.do_remote_decode), given.lease_name)
    host, port = given.remote_host, given.remote_port
    if not (host and port and given.remote_engine_id and given.remote_lease):
        raise ApiError(400, f"{FIELD} must be those that a prefill pod gave", param=FIELD)
    return Handoff(ticket=Ticket(host, port, given.remote_engine_id, given.remote_lease))


def transfer_params(ticket: Ticket) -> TransferParams:
    return TransferParams(
        do_remote_decode=False,
        do_remote_prefill=True,
        remote_engine_id=ticket.incarnation,
        remote_host=ticket.host,
        remote_port=ticket.port,
        remote_lease=ticket.lease,
    )

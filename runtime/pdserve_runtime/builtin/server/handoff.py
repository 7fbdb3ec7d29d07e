"""Reads a request's `kv_transfer_params`, and writes those of a prefill pod's answer."""

from dataclasses import dataclass
from typing import Any

from pdserve_runtime.cache.messages import Ticket
from pdserve_runtime.web.handoff import TransferParams, read_transfer_params


@dataclass(frozen=True)
class Handoff:
    wants_lease: bool = False
    lease_name: str | None = None  # lets a router end the lease, even if it missed the answer
    ticket: Ticket | None = None


def read_handoff(body: dict[str, Any]) -> Handoff:
    given = read_transfer_params(body)
    if not given.do_remote_prefill:
        return Handoff(bool(given.do_remote_decode), given.lease_name)
    host, port = given.remote_host, given.remote_port
    assert host and port and given.remote_engine_id and given.remote_lease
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

"""A backend moves a lease's bytes. Leases and control messages are the same for every backend."""

from typing import Protocol

from pdserve_runtime.builtin.transfer import wire
from pdserve_runtime.builtin.transfer.leases import Lease
from pdserve_runtime.builtin.transfer.peer import Peer
from pdserve_runtime.cache.arena import Blocks


class Backend(Protocol):
    name: str
    transport: str  # as /status shows it

    def admit(self, lease: Lease) -> wire.PeerReply:
        """Answers an `Open` that has passed every check."""

    def read(self, span: wire.Span, lease: Lease) -> wire.Frames:
        """Answers a `Read`, or raises a RefusalError."""

    def copy(self, peer: Peer, opening: wire.Open, blocks: Blocks) -> None:
        """Opens the lease and fills `blocks` from its last ones, or raises a PullError.

        Either way, nothing writes to them afterwards. Several threads call this at once.
        """

    def tend(self) -> None:
        """Does upkeep. It is called several times a second, and must not block."""

    def close(self) -> None: ...

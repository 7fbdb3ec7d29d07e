"""What moves a lease's bytes. Leases and control messages are the same for every back end."""

from typing import Protocol

from pdserve_runtime.builtin.transfer import wire
from pdserve_runtime.builtin.transfer.leases import Lease
from pdserve_runtime.builtin.transfer.peer import Peer
from pdserve_runtime.cache.arena import Blocks


class Backend(Protocol):
    name: str
    transport: str  # for /status

    def admit(self, lease: Lease) -> wire.PeerReply:
        """The answer to an `Open` that has passed every check."""

    def read(self, span: wire.Span, lease: Lease) -> wire.Frames:
        """The answer to a `Read`, or a RefusalError."""

    def copy(self, peer: Peer, opening: wire.Open, blocks: Blocks) -> None:
        """Opens the lease and fills `blocks` from its last ones, or raises a PullError.

        Either way, nothing writes to them afterwards. Several threads call this at once.
        """

    def tend(self) -> None:
        """Upkeep, several times a second. It must not wait."""

    def close(self) -> None: ...

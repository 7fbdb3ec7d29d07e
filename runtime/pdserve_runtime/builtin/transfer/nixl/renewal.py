"""Renews a lease during NIXL reads. The peer cannot see those, and would let the lease expire."""

import time

import zmq

from pdserve_runtime.builtin.transfer import wire
from pdserve_runtime.builtin.transfer.peer import Peer, PullError

_RENEWALS_PER_LEASE = 4


class Renewal:
    def __init__(self, peer: Peer, lease_seconds: float) -> None:
        self._peer = peer
        self._interval = lease_seconds / _RENEWALS_PER_LEASE
        self._due = time.monotonic() + self._interval
        self._unanswered = False
        self._failure: Exception | None = None

    def tick(self) -> None:
        """Renews if due. Never waits or raises, since the caller cannot abandon its read."""
        if self._failure or time.monotonic() < self._due:
            return
        if self._unanswered and not self._peer.answered:
            return
        try:
            self.settle()
            self._peer.send(wire.Renew(self._peer.ticket.lease))
        except (PullError, zmq.ZMQError) as error:
            self._failure = error
        else:
            self._unanswered, self._due = True, time.monotonic() + self._interval

    def settle(self) -> None:
        """Waits for the answer to the last renewal, and raises if any renewal failed."""
        if self._failure:
            raise self._failure
        if self._unanswered:
            self._unanswered = False
            self._peer.receive(wire.Agreed)

"""The agent that reads, and the peers that it is connected to."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import zmq

from pdserve_runtime.builtin.transfer.nixl.agent import Agent, NixlError, Ranges
from pdserve_runtime.builtin.transfer.peer import Connection, PullError, connect
from pdserve_runtime.cache.messages import Ticket

_KEEPALIVE_SECONDS = 30


@dataclass
class _Remote:
    watch: Connection  # an idle connection that shows the peer's exit, which NIXL does not report
    pulls: int = 0
    failed: bool = False


class Reader:
    """Reads from peers, and is safe for threads.

    The agent has no thread of its own, and works only inside our calls, under one lock. NIXL's
    thread can close a dead peer's endpoint while another uses it, and so crash the process.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._lock = threading.Lock()
        self._context = zmq.Context()
        self._remotes: dict[str, _Remote] = {}  # by incarnation, since addresses are reused

    @contextmanager
    def connected(self, ticket: Ticket, metadata: bytes) -> Iterator[None]:
        """Keeps the peer registered for a pull, since NIXL abandons reads from a removed peer."""
        with self._lock:
            remote = self._remotes.get(ticket.incarnation) or self._add(ticket, metadata)
            remote.pulls += 1
        try:
            yield
        except NixlError:
            remote.failed = True
            raise
        finally:
            with self._lock:
                remote.pulls -= 1
                if remote.failed and not remote.pulls:
                    self._remove(ticket.incarnation)

    def start(self, incarnation: str, theirs: Ranges, ours: Ranges) -> int:
        with self._lock:
            return self._agent.start_read(incarnation, theirs, ours)

    def has_ended(self, read: int) -> bool:
        with self._lock:
            return self._agent.has_ended(read)

    def forget_departed(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._agent.make_progress()
            for incarnation, remote in list(self._remotes.items()):
                if not remote.pulls and remote.watch.lost:
                    self._remove(incarnation)
        finally:
            self._lock.release()

    def close(self) -> None:
        for incarnation in list(self._remotes):
            self._remove(incarnation)
        self._context.destroy(linger=0)
        self._agent.close()

    def _add(self, ticket: Ticket, metadata: bytes) -> _Remote:
        watch = Connection(self._context)
        try:
            watch.socket.setsockopt(zmq.TCP_KEEPALIVE, 1)  # a lost node closes no connection
            watch.socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, _KEEPALIVE_SECONDS)
            watch.socket.setsockopt(zmq.TCP_KEEPALIVE_INTVL, _KEEPALIVE_SECONDS)
            connect(watch.socket, ticket)
            name = self._agent.add_remote(metadata)
            if name != ticket.incarnation:
                if name not in self._remotes:
                    self._agent.remove_remote(name)
                raise PullError("the peer's NIXL metadata is of another incarnation")
        except BaseException:
            watch.close()
            raise
        self._remotes[name] = _Remote(watch)
        return self._remotes[name]

    def _remove(self, incarnation: str) -> None:
        self._remotes.pop(incarnation).watch.close()
        self._agent.remove_remote(incarnation)

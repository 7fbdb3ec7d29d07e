"""The side that reads: copies a peer's lease into blocks of this cache."""

import asyncio
import threading
import time
import uuid
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice

import msgspec
import numpy as np
import xxhash
import zmq

from pdserve_runtime.cache.arena import Arena, Blocks, Bytes
from pdserve_runtime.cache.layout import Layout
from pdserve_runtime.transfer import wire

_WINDOW = 8  # messages in flight, which bounds the memory of both sides
_TICK_MS = 50
_GOODBYE_MS = 1000


class PullError(Exception):
    """The destination blocks hold nothing of use."""


class Puller:
    def __init__(
        self, arena: Arena, layout: Layout, fingerprint: str, stall_seconds: float, threads: int
    ) -> None:
        self._arena, self._layout = arena, layout
        self._fingerprint, self._stall_seconds = fingerprint, stall_seconds
        self._largest = wire.largest_message(layout)
        self._context = zmq.Context()
        self._context.set(
            zmq.MAX_SOCKETS, min(1024 + 4 * threads, self._context.get(zmq.SOCKET_LIMIT))
        )
        # A thread for each pull, so that a stalled peer delays no other.
        self._threads = ThreadPoolExecutor(threads, "pull")

    async def pull(
        self,
        ticket: wire.Ticket,
        prompt_digest: bytes,
        skip: int,
        blocks: Blocks,
        cancel: threading.Event,
    ) -> None:
        """Fills `blocks` from the lease's blocks after the first `skip`, then ends the lease."""
        opening = wire.Open(
            ticket.lease, ticket.incarnation, self._fingerprint, prompt_digest, skip + len(blocks)
        )
        await asyncio.get_running_loop().run_in_executor(
            self._threads, self._pull, ticket, opening, blocks, cancel
        )

    def close(self) -> None:
        self._threads.shutdown()
        self._context.destroy(linger=0)

    def _pull(
        self, ticket: wire.Ticket, opening: wire.Open, blocks: Blocks, cancel: threading.Event
    ) -> None:
        try:
            # A new connection each time: nothing of an earlier pull or peer can arrive on it.
            with closing(_Peer(self._context, self._largest, self._stall_seconds, cancel)) as peer:
                peer.connect(ticket)
                peer.agree(opening)
                self._copy(peer, opening, blocks)
                peer.agree(wire.Close(ticket.lease))
        except (PullError, zmq.ZMQError) as error:
            self.decline(ticket)
            raise PullError(f"pull from {ticket.host}:{ticket.port}: {error}") from error
        finally:
            # After a failure too, or a late copy could land in a block that was reused.
            self._arena.synchronize()

    def decline(self, ticket: wire.Ticket) -> None:
        """Lets the peer free its blocks now. If this is lost, the lease expires."""
        with suppress(zmq.ZMQError), self._context.socket(zmq.DEALER) as socket:
            socket.setsockopt(zmq.LINGER, _GOODBYE_MS)
            _connect(socket, ticket)
            socket.send(msgspec.msgpack.encode(wire.Close(ticket.lease)), zmq.DONTWAIT)

    def _copy(self, peer: "_Peer", opening: wire.Open, blocks: Blocks) -> None:
        skip = opening.blocks - len(blocks)
        unasked = wire.plan_spans(self._layout, skip, opening.blocks)
        asked: deque[wire.Span] = deque()
        while True:
            for span in islice(unasked, _WINDOW - len(asked)):
                peer.send(wire.Read(opening.lease, span))
                asked.append(span)
            if not asked:
                return
            span = asked.popleft()
            payload = peer.receive_pieces(span, span.nbytes(self._layout))
            targets = blocks[span.first_block - skip : span.end_block - skip]
            for tensor, pieces in span.split(self._layout, payload):
                self._arena.write(tensor, targets, pieces)


class _Peer:
    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        largest: int,
        stall_seconds: float,
        cancel: threading.Event,
    ) -> None:
        self._stall_seconds, self._cancel = stall_seconds, cancel
        self._socket = context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.MAXMSGSIZE, largest)
        self._socket.setsockopt(zmq.RCVHWM, 4 * _WINDOW)
        self._socket.setsockopt(zmq.RCVTIMEO, _TICK_MS)
        self._socket.setsockopt(zmq.SNDTIMEO, int(stall_seconds * 1000))
        # Left to itself, zmq would hide a dead peer by reconnecting.
        lost = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._lost = self._socket.get_monitor_socket(lost, f"inproc://{uuid.uuid4()}")

    def connect(self, ticket: wire.Ticket) -> None:
        _connect(self._socket, ticket)

    def send(self, request: wire.Request) -> None:
        self._socket.send(msgspec.msgpack.encode(request))

    def agree(self, request: wire.Open | wire.Close) -> None:
        self.send(request)
        if not isinstance(self._receive()[0], wire.Agreed):
            raise PullError("the peer answered out of turn")

    def receive_pieces(self, span: wire.Span, nbytes: int) -> Bytes:
        reply, frames = self._receive()
        if not isinstance(reply, wire.Pieces) or reply.span != span:
            raise PullError("the peer answered out of turn")
        if [len(frame) for frame in frames] != [nbytes]:
            raise PullError("a message has the wrong length")
        if xxhash.xxh3_64_intdigest(frames[0].buffer) != reply.checksum:
            raise PullError("a message failed its checksum")
        return np.frombuffer(frames[0].buffer, np.uint8)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._lost.close(linger=0)
        self._socket.close(linger=0)

    def _receive(self) -> tuple[wire.Reply, list[zmq.Frame]]:
        deadline = time.monotonic() + self._stall_seconds
        while not self._cancel.is_set():
            try:
                header, *frames = self._socket.recv_multipart(copy=False)
            except zmq.Again:
                if self._lost.poll(0):
                    raise PullError("the connection was refused or lost") from None
                if time.monotonic() > deadline:
                    raise PullError(f"no answer for {self._stall_seconds:g} s") from None
            else:
                return _decode(header), frames
        raise PullError("cancelled")


def _connect(socket: "zmq.Socket[bytes]", ticket: wire.Ticket) -> None:
    socket.setsockopt(zmq.IPV6, ":" in ticket.host)
    socket.connect(wire.endpoint(ticket.host, ticket.port))


_decoder = msgspec.msgpack.Decoder(wire.Reply)


def _decode(header: zmq.Frame) -> wire.Reply:
    try:
        reply: wire.Reply = _decoder.decode(header.buffer)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PullError(f"unreadable reply: {error}") from error
    if isinstance(reply, wire.Refused):
        raise PullError(f"refused: {reply.reason[:200]}")
    return reply

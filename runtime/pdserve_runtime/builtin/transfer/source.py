"""The source side of a transfer: answers peers' requests for leased blocks."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
import zmq

from pdserve_runtime.builtin.transfer import wire
from pdserve_runtime.builtin.transfer.backend import Backend
from pdserve_runtime.builtin.transfer.doorman import Doorman
from pdserve_runtime.builtin.transfer.leases import Lease, Leases, RefusalError
from pdserve_runtime.cache.arena import Blocks
from pdserve_runtime.cache.messages import Ticket
from pdserve_runtime.errors import FatalError

_TICK_SECONDS = 0.1
_QUEUED_REPLIES = 32  # for each peer; a peer that asks for more without reading loses replies


class Source:
    def __init__(
        self, backend: Backend, leases: Leases, incarnation: str, fingerprint: str
    ) -> None:
        self.leases = leases
        self._backend = backend
        self._incarnation, self._fingerprint = incarnation, fingerprint
        self._decoder = msgspec.msgpack.Decoder(wire.PeerRequest)
        self._stopping = threading.Event()
        self._threads = ThreadPoolExecutor(2, "source")
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.MAXMSGSIZE, wire.MAX_HEADER_BYTES)
        self._socket.setsockopt(zmq.SNDHWM, _QUEUED_REPLIES)
        self._socket.setsockopt(zmq.RCVTIMEO, int(_TICK_SECONDS * 1000))
        self._socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
        self._doorman = Doorman(self._socket, leases)
        self._address = ("", 0)

    def bind(self, host: str, port: int, advertised_host: str) -> None:
        self._socket.setsockopt(zmq.IPV6, ":" in advertised_host)
        try:
            self._socket.bind(wire.endpoint(host or "*", port))
        except zmq.ZMQError as error:
            raise FatalError(
                "PortInUse", f"cannot listen for KV transfers on port {port}: {error}"
            ) from error
        bound = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._address = (advertised_host, int(bound.rpartition(":")[2]))

    def grant(
        self, blocks: Blocks, prompt_digest: bytes, on_end: Callable[[bool], object]
    ) -> Ticket:
        secret = self.leases.grant(blocks, prompt_digest, on_end)
        return Ticket(*self._address, self._incarnation, secret)

    async def serve(self) -> None:
        start = partial(asyncio.get_running_loop().run_in_executor, self._threads)
        try:
            await asyncio.gather(
                start(self._answer_peers), start(self._doorman.work_until, self._stopping)
            )
        finally:
            self._stop()

    def close(self) -> None:
        self._stop()
        self._context.destroy(linger=0)

    def _stop(self) -> None:
        self._stopping.set()
        self._threads.shutdown()

    def _answer_peers(self) -> None:
        next_sweep = 0.0
        while not self._stopping.is_set():
            if time.monotonic() >= next_sweep:
                self.leases.end_expired()
                self._backend.tend()
                next_sweep = time.monotonic() + _TICK_SECONDS
            try:
                peer, request, *_ = wire.receive_frames(self._socket)
            except zmq.Again:
                continue
            wire.send_frames(self._socket, [peer.bytes, *self.answer(request.bytes)])

    def answer(self, data: bytes) -> wire.Frames:
        reply: wire.PeerReply = wire.Agreed()
        try:
            request = self._decoder.decode(data)
            with self.leases.use(request.lease) as lease:
                match request:
                    case wire.Open():
                        self._check(request, lease)
                        reply = self._backend.admit(lease)
                    case wire.Read():
                        return self._backend.read(request.span, lease)
                    case wire.Renew():
                        pass  # `use` has renewed the lease
                    case wire.Close():
                        self.leases.end(request.lease)
        except (RefusalError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            reply = wire.Refused(str(error)[:200])
        return [msgspec.msgpack.encode(reply)]

    def _check(self, request: wire.Open, lease: Lease) -> None:
        if request.incarnation != self._incarnation:
            raise RefusalError(f"incarnation {request.incarnation} is not {self._incarnation}")
        if request.backend != self._backend.name:
            raise RefusalError(f"transfer.backend {request.backend} is not {self._backend.name}")
        if request.fingerprint != self._fingerprint:
            raise RefusalError(f"fingerprint {request.fingerprint} is not {self._fingerprint}")
        if request.prompt_digest != lease.prompt_digest or request.blocks != len(lease.blocks):
            raise RefusalError("the lease is for another prompt")

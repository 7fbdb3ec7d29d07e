"""TCP relays that can stall, damage or cut what flows back to their client."""

import json
import re
import select
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass, field

from tests.support.pods import HOST
from tests.support.waiting import wait_for


class Relay:
    """Runs a subclass's `_relay` for each client. Setting `resume` releases any held bytes."""

    def __init__(self, host, port):
        self._target = (host, port)
        self._listener = socket.create_server((host, 0))
        self.port = self._listener.getsockname()[1]
        self.resume = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.resume.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()


class FaultyLink(Relay):
    """Stalls after a number of bytes from the server, or flips a bit in one of them."""

    def __init__(self, port, *, stall_after=None, flip_at=None):
        self._stall_after, self._flip_at = stall_after, flip_at
        self.stalled, self._stalled_relay = threading.Event(), None
        super().__init__(HOST, port)

    def flush(self):
        """Lets the held bytes go, and returns once their connection is over."""
        self.resume.set()
        self._stalled_relay.join(60)
        assert not self._stalled_relay.is_alive(), "the puller is still connected"

    def _relay(self, client):
        passed = 0
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            while True:
                for source in select.select([client, server], [], [])[0]:
                    data = bytearray(source.recv(4096))
                    if not data:
                        return
                    if source is client:
                        server.sendall(data)
                        continue
                    if self._flip_at is not None and 0 <= self._flip_at - passed < len(data):
                        data[self._flip_at - passed] ^= 1
                    passed += len(data)
                    if self._stall_after is not None and passed > self._stall_after:
                        self._stalled_relay = threading.current_thread()
                        self.stalled.set()
                        self.resume.wait(240)
                    client.sendall(data)


@dataclass
class Cut:
    """A fault that passes on this many events and a few bytes more, then hangs up once `now`."""

    events: int = 0
    answer: bytearray = field(default_factory=bytearray)  # all that the pod sent
    now: bool = True

    def passable(self):
        ends = [found.end() for found in re.finditer(b"\n\n", self.answer)]
        if len(ends) < self.events:
            return self.answer
        return self.answer[: ends[self.events - 1] + 18] if self.events else b""

    def whole_stream(self):
        wait_for(lambda: b"data: [DONE]" in self.answer, "the pod to finish")
        return [json.loads(data) for data in re.findall(b"data: ({.*})\n", bytes(self.answer))]


@dataclass
class Divert:
    """A fault that sends a request to another pod, as if that pod had taken over the address."""

    port: int


class PodLink(FaultyLink):
    """A relay to a pod's HTTP port. Each completion request takes the next of `faults`."""

    def __init__(self, pod, faults):
        self._faults = faults
        super().__init__(pod.port)

    def _relay(self, client):
        cut, passed = None, 0
        server = None
        with suppress(OSError), client:
            server = socket.create_connection(self._target)
            while not (cut and cut.now and cut.answer):
                for source in select.select([client, server], [], [], 0.01 if cut else None)[0]:
                    if not (data := source.recv(65536)):
                        raise ConnectionError
                    if source is client:
                        fault = (
                            self._faults.pop(0) if data[:4] == b"POST" and self._faults else None
                        )
                        if isinstance(fault, Divert):
                            server.close()
                            server = socket.create_connection((HOST, fault.port))
                            data = data.replace(b"\r\n", b"\r\nConnection: close\r\n", 1)
                        elif fault:
                            cut = fault
                        server.sendall(data)
                    elif cut:
                        cut.answer += data
                        client.sendall((allowed := cut.passable())[passed:])
                        passed = len(allowed)
                    else:
                        client.sendall(data)
        if server:
            server.close()

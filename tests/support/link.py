"""A TCP relay on loopback that can stall or damage what flows back to its client."""

import select
import socket
import threading
from contextlib import suppress

from tests.support.pods import HOST


class FaultyLink:
    def __init__(self, port, *, stall_after=None, flip_at=None):
        self._target = (HOST, port)
        self._stall_after, self._flip_at = stall_after, flip_at
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.stalled, self.resume = threading.Event(), threading.Event()
        self._stalled_relay = None
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.resume.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def flush(self):
        """Lets the held bytes go, and returns once their connection is over."""
        self.resume.set()
        self._stalled_relay.join(60)
        assert not self._stalled_relay.is_alive(), "the puller is still connected"

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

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

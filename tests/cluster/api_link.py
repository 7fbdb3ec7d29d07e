"""A relay between a pod and the API server, on the node's address, that can fall silent."""

import select
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from tests.cluster.workspace import with_env
from tests.support.link import Relay


class ApiLink(Relay):
    def __init__(self, cluster):
        self._open, self._silenced = set(), set()
        super().__init__(cluster.node_address, urlsplit(cluster.server).port)
        self.passing = self.resume  # an Event: while it is clear, every answer is held back
        self.passing.set()

    @property
    def router_fields(self):
        host, port = self._listener.getsockname()
        return with_env("router", KUBERNETES_SERVICE_HOST=host, KUBERNETES_SERVICE_PORT=port)

    def cut(self):
        """Silently drop all further answers on the open connections. New connections work."""
        self._silenced |= self._open

    def _relay(self, client):
        self._open.add(client)
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if source is client:
                        server.sendall(data)
                    elif self.passing.wait(240) and client not in self._silenced:
                        client.sendall(data)

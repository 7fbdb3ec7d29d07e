"""While a switch file exists, a cache owner's pulls go through a relay that faults them.

The file holds "cut" or "corrupt". With any other word, the relay stalls.
"""

import select
import socket
import threading
from contextlib import suppress
from pathlib import Path

import msgspec

_HEALTHY_BYTES = 1000  # past the handshake, and inside the first block


def install(switch):
    from pdserve_runtime.builtin.transfer import peer

    connect = peer.connect

    def connect_through_relay(zmq_socket, ticket):
        with suppress(FileNotFoundError):
            fault, listener = Path(switch).read_text(), socket.create_server(("127.0.0.1", 0))
            threading.Thread(target=_relay, args=[listener, ticket, fault], daemon=True).start()
            host, port = listener.getsockname()
            ticket = msgspec.structs.replace(ticket, host=host, port=port)
        connect(zmq_socket, ticket)

    peer.connect = connect_through_relay


def _relay(listener, ticket, fault):
    listener.settimeout(10)
    passed = 0
    with (
        suppress(OSError),
        listener,
        listener.accept()[0] as client,
        socket.create_connection((ticket.host, ticket.port), 10) as server,
    ):
        while readable := select.select([client, server], [], [], 60)[0]:
            if not (data := readable[0].recv(512)):
                return
            if readable[0] is client:
                server.sendall(data)
                continue
            passed += len(data)
            if passed < _HEALTHY_BYTES:
                client.sendall(data)
            elif fault == "cut":
                return
            elif fault == "corrupt":
                client.sendall(bytes(len(data)) if passed < 5 * _HEALTHY_BYTES else data)

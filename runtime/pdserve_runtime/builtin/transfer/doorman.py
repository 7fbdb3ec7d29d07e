"""Lets a connection into the transfer port only if it shows an open lease as its password.

libzmq cannot limit the frames in a message, so a stranger who got in could fill the memory.
"""

import threading

import zmq

from pdserve_runtime.builtin.transfer.leases import Leases

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"  # libzmq asks here about each connection of its context


class Doorman:
    def __init__(self, guarded: "zmq.Socket[bytes]", leases: Leases) -> None:
        self._leases = leases
        guarded.setsockopt(zmq.PLAIN_SERVER, 1)
        self._socket = guarded.context.socket(zmq.REP)
        self._socket.setsockopt(zmq.RCVTIMEO, guarded.getsockopt(zmq.RCVTIMEO))
        self._socket.bind(_ZAP_ENDPOINT)

    def work_until(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            try:
                version, request_id, *_, password = self._socket.recv_multipart()
            except zmq.Again:
                continue
            code = b"200" if self._leases.is_open(password.decode(errors="replace")) else b"400"
            self._socket.send_multipart([version, request_id, code, b"", b"", b""])

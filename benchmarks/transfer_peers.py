"""What a pull is measured against: a raw socket and plain NIXL, on the same arenas."""

import multiprocessing
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

from pdserve_runtime.process.host import die_with_parent
from tests.support.children import Consumer

_BYTES_PER_CALL = 8 << 20
_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Side:
    attach_socket: Path
    blocks: list[int]


def pieces(cache: Consumer, blocks: list[int]) -> list[np.ndarray]:
    views = [cache.cache.arena.view(tensor) for tensor in cache.layout.tensors]
    return [view[block] for view in views for block in blocks]


@contextmanager
def raw_socket(source: Side, target: Side) -> Iterator[Callable[[], None]]:
    """Sends straight from the cache over an open connection, with no framing and no checksum."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        Consumer(target.attach_socket) as cache,
    ):
        listener.settimeout(_PATIENCE_SECONDS)
        batches = _batches(cache, target.blocks)
        with _child(_send_raw, source, listener.getsockname()[1]), listener.accept()[0] as sock:

            def move() -> None:
                sock.sendall(b"!")
                for batch in batches:
                    assert sock.recvmsg_into(batch, 0, socket.MSG_WAITALL)[0] == _BYTES_PER_CALL

            yield move


def _send_raw(source: Side, port: int) -> None:
    die_with_parent()
    cache = Consumer(source.attach_socket)
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        batches = _batches(cache, source.blocks)
        while sock.recv(1):
            for batch in batches:
                assert sock.sendmsg(batch) == _BYTES_PER_CALL


def _batches(cache: Consumer, blocks: list[int]) -> list[list[memoryview]]:
    buffers = [piece.data for piece in pieces(cache, blocks)]
    count = _BYTES_PER_CALL // buffers[0].nbytes
    return [buffers[start : start + count] for start in range(0, len(buffers), count)]


@contextmanager
def plain_nixl(source: Side, target: Side) -> Iterator[Callable[[], None]]:
    """NIXL's own Python API: one READ, built beforehand, and a busy wait on each side."""
    ours, theirs = multiprocessing.Pipe()
    with _child(_serve_nixl, source, theirs) as server, Consumer(target.attach_socket) as cache:
        assert ours.poll(_PATIENCE_SECONDS)
        remote = ours.recv_bytes()
        # With no thread of its own, the reader has a core to itself, which is faster.
        agent, ranges = _nixl_agent("reader", cache, target.blocks, own_thread=False)
        name = agent.add_remote_agent(remote)
        wanted = np.frombuffer(ours.recv_bytes(), np.uint64).reshape(-1, 3)
        lists = (agent.get_xfer_descs(rows, "DRAM") for rows in (ranges, wanted))
        read = agent.initialize_xfer("READ", *lists, name)

        def move() -> None:
            # The server spins even when idle, and would take a core from the other contenders.
            os.kill(server, signal.SIGCONT)
            state = agent.transfer(read)
            while state == "PROC":
                state = agent.check_xfer_state(read)
            os.kill(server, signal.SIGSTOP)
            assert state == "DONE"

        move()
        yield move
        read.release()


def _serve_nixl(source: Side, pipe: Connection) -> None:
    die_with_parent()
    cache = Consumer(source.attach_socket)
    agent, ranges = _nixl_agent("server", cache, source.blocks, own_thread=True)
    pipe.send_bytes(agent.get_agent_metadata())
    pipe.send_bytes(ranges.tobytes())
    signal.pause()


def _nixl_agent(name: str, cache: Consumer, blocks: list[int], *, own_thread: bool):
    from nixl_cu12 import nixl_agent, nixl_agent_config

    agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=own_thread))
    agent.register_memory([(cache.cache.arena.address, cache.layout.nbytes, 0, "")], "DRAM")
    ranges = [(piece.ctypes.data, piece.nbytes, 0) for piece in pieces(cache, blocks)]
    return agent, np.array(ranges, np.uint64)


@contextmanager
def _child(main: Callable[..., None], *args: object) -> Iterator[int]:
    process = multiprocessing.get_context("spawn").Process(target=main, args=args)
    process.start()
    try:
        yield process.pid
    finally:
        process.kill()
        process.join()

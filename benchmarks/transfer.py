"""A pull of scattered 16 KB pieces between two cache owners, against a raw socket."""

import multiprocessing
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.report import Row, report
from pdserve_runtime.cache.messages import LeaseGranted, PullEnded
from tests.support.checkpoints import write_checkpoint
from tests.support.children import Consumer, Owner, make_launch, same_bytes

PIECE_BYTES = 16 << 10
TOTAL_BYTES = 64 << 20
ROUNDS = 31
_PIECES_PER_CALL = 512


def pieces(cache: Consumer, blocks: list[int]) -> list[memoryview]:
    views = [cache.cache.arena.view(tensor) for tensor in cache.layout.tensors]
    return [view[block].data for view in views for block in blocks]


def batches(buffers: list[memoryview]) -> Iterator[list[memoryview]]:
    return (buffers[i : i + _PIECES_PER_CALL] for i in range(0, len(buffers), _PIECES_PER_CALL))


def send_raw(path: Path, blocks: list[int], port: int) -> None:
    """Straight from the cache to the kernel, with no framing and no checksum."""
    with Consumer(path) as cache, socket.create_connection(("127.0.0.1", port)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ready = list(batches(pieces(cache, blocks)))
        while sock.recv(1):
            for batch in ready:
                assert sock.sendmsg(batch) == len(batch) * PIECE_BYTES


def receive_raw(sock: socket.socket, ready: list[list[memoryview]]) -> None:
    sock.sendall(b"!")
    for batch in ready:
        assert sock.recvmsg_into(batch, 0, socket.MSG_WAITALL)[0] == len(batch) * PIECE_BYTES


def main() -> int:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = write_checkpoint(folder / "model", head_dim=128, num_hidden_layers=16)
        sockets = [folder / "source", folder / "target"]
        for path in sockets:
            stack.enter_context(
                Owner(make_launch(model, path, cache={"size_bytes": 2 * TOTAL_BYTES}))
            )
        source, target = (stack.enter_context(Consumer(p, allocates=True)) for p in sockets)
        assert {tensor.piece_bytes for tensor in source.layout.tensors} == {PIECE_BYTES}
        source.fill(seed=1)
        count = TOTAL_BYTES // source.layout.block_bytes
        rng = np.random.default_rng(0)
        sent, kept = (
            rng.permutation(source.layout.usable_blocks)[:count].tolist() for _ in range(2)
        )

        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(60)
        arguments = (sockets[0], sent, listener.getsockname()[1])
        multiprocessing.get_context("spawn").Process(target=send_raw, args=arguments).start()
        raw = stack.enter_context(listener.accept()[0])
        ready = list(batches(pieces(target, kept)))

        def pull() -> None:
            source.grant(sent)
            target.start_pull(source.expect(LeaseGranted).ticket, kept)
            assert target.expect(PullEnded).error is None

        speeds: dict[str, list[float]] = {"pull": [], "raw": []}
        for _ in range(ROUNDS):
            for name, move in (("pull", pull), ("raw", lambda: receive_raw(raw, ready))):
                for piece in pieces(target, kept):
                    piece[:8] = bytes(8)
                start = time.perf_counter()
                move()
                speeds[name].append(TOTAL_BYTES / (time.perf_counter() - start) / 1e9)
                assert same_bytes(target.read(kept), source.read(sent))

    ours, theirs = (statistics.median(speeds[name]) for name in ("pull", "raw"))
    return report(
        f"Transfer of 64 MiB in scattered 16 KiB pieces, median of {ROUNDS}",
        [
            Row("Lease and pull, with checksums", ours, "GB/s"),
            Row("Raw socket", theirs, "GB/s"),
            Row("Ratio", ours / theirs, at_least=0.6),
        ],
    )


if __name__ == "__main__":
    sys.exit(main())

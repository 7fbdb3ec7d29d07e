"""The router's cost beside vllm-router's, each on one core, in front of the same stand-in pods."""

import asyncio
import json
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager

import psutil
import uvloop

from benchmarks.report import Row, report
from tests.support.pods import HOST, MODEL, Router, Server, VllmRouter, free_port

ROUNDS = 7
FIRST_TOKENS = 100  # in each round
STREAMS = 64
FLOOD_CHUNKS = 1000
PACED_CHUNKS, PACE_SECONDS = 150, 0.01
LAST_HTTP_CHUNK = b"\r\n0\r\n\r\n"


class Client:
    """One kept-alive connection, read as bare bytes to keep it faster than the routers."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def stream(self, chunks: int, pause: float = 0) -> float:
        """Returns the seconds to the first chunk."""
        fields = {"model": MODEL, "prompt": str(pause), "max_tokens": chunks, "stream": True}
        body = json.dumps(fields)
        head = "POST /v1/completions HTTP/1.1\r\nHost: router\r\nContent-Type: application/json"
        start = time.perf_counter()
        self._writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        answer = bytearray(await self._reader.readuntil(b"data: "))
        first = time.perf_counter() - start
        while not answer.endswith(LAST_HTTP_CHUNK):
            data = await self._reader.read(1 << 20)
            assert data, "the stream was cut"
            answer += data
        assert answer.count(b"\n\n") == chunks + 1, "chunks were lost"
        return first


@asynccontextmanager
async def clients(server: Server, count: int) -> AsyncIterator[list[Client]]:
    opened = [await asyncio.open_connection(HOST, server.port) for _ in range(count)]
    async with asyncio.timeout(120):
        yield [Client(*pair) for pair in opened]
    for _, writer in opened:
        writer.close()


async def first_token_ms(server: Server) -> float:
    async with clients(server, 1) as (client,):
        return 1e3 * statistics.median([await client.stream(3) for _ in range(FIRST_TOKENS)])


async def flood_chunks_per_second(server: Server) -> float:
    async with clients(server, STREAMS) as many:
        start = time.perf_counter()
        await asyncio.gather(*(client.stream(FLOOD_CHUNKS) for client in many))
        return STREAMS * FLOOD_CHUNKS / (time.perf_counter() - start)


async def paced_cpu_us_per_chunk(server: Server) -> float:
    process = psutil.Process(server.process.pid)
    async with clients(server, STREAMS) as many:
        before = sum(process.cpu_times()[:2])
        await asyncio.gather(*(client.stream(PACED_CHUNKS, PACE_SECONDS) for client in many))
        return 1e6 * (sum(process.cpu_times()[:2]) - before) / (STREAMS * PACED_CHUNKS)


@contextmanager
def on_cores(cores: set[int]) -> Iterator[None]:
    """Processes started within inherit these cores, and size their thread pools by them."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    yield
    os.sched_setaffinity(0, before)


def instant_pod(role: str) -> Server:
    port = free_port()
    return Server([sys.executable, "-m", "benchmarks.instant_pod", role, str(port)], port)


def measure() -> dict[tuple[str, str], float]:
    router_core, *other_cores = sorted(os.sched_getaffinity(0))
    if not other_cores:
        sys.exit("this benchmark needs two cores")
    with ExitStack() as stack:
        keep = stack.enter_context
        keep(on_cores(set(other_cores)))
        prefill, decode = (keep(instant_pod(role)).wait_ready() for role in ("prefill", "decode"))
        with on_cores({router_core}):
            ours = keep(Router(prefill, decode))
            theirs = keep(VllmRouter(prefill, decode, "--log-level", "warning"))
        servers = {"ours": ours.wait_ready(), "theirs": theirs.wait_ready("/health")}
        servers["direct"] = decode
        figures = defaultdict(list)
        for _ in range(1 + ROUNDS):
            for figure in (first_token_ms, flood_chunks_per_second, paced_cpu_us_per_chunk):
                for name, server in servers.items():
                    if (figure, server) != (paced_cpu_us_per_chunk, decode):
                        figures[figure.__name__, name].append(uvloop.run(figure(server)))
        assert not ours.counts(), f"the router recovered from faults: {ours.counts()}"
    # The first round only warms the routers up.
    return {key: statistics.median(values[1:]) for key, values in figures.items()}


def main() -> int:
    found = measure()
    names = ("ours", "theirs")
    added = [found["first_token_ms", name] - found["first_token_ms", "direct"] for name in names]
    flood = [found["flood_chunks_per_second", name] / 1e3 for name in (*names, "direct")]
    cpu = [found["paced_cpu_us_per_chunk", name] for name in names]
    return report(
        f"The router on one core, median of {ROUNDS} rounds",
        [
            Row("Added to the median first token", added[0], "ms", at_most=2),
            Row("  vllm-router", added[1], "ms"),
            Row("Chunks relayed", flood[0], "k/s"),
            Row("  vllm-router", flood[1], "k/s"),
            Row("  with no router", flood[2], "k/s"),
            Row("  ours over vllm-router's", flood[0] / flood[1], at_least=0.5),
            Row("CPU per paced chunk", cpu[0], "us"),
            Row("  vllm-router", cpu[1], "us"),
            Row("  ours over vllm-router's", cpu[0] / cpu[1], at_most=3),
        ],
    )


if __name__ == "__main__":
    sys.exit(main())

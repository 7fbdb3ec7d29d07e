"""The router's cost beside vllm-router's, each on one core, in front of the same stand-in pods."""

import sys
from contextlib import ExitStack
from typing import Any

from benchmarks import relaying
from benchmarks.relaying import ROUNDS, Way, on_cores
from benchmarks.report import Row, report
from tests.support.pods import MODEL, Router, Server, VllmRouter, free_port


def completion(chunks: int, pause: float) -> tuple[str, dict[str, Any]]:
    body = {"model": MODEL, "prompt": str(pause), "max_tokens": chunks, "stream": True}
    return "/v1/completions", body


def instant_pod(role: str) -> Server:
    port = free_port()
    return Server([sys.executable, "-m", "benchmarks.instant_pod", role, str(port)], port)


def measure() -> list[dict[str, float]]:
    router_core, other_cores = relaying.split_cores()
    with ExitStack() as stack:
        keep = stack.enter_context
        keep(on_cores(other_cores))
        prefill, decode = (keep(instant_pod(role)).wait_ready() for role in ("prefill", "decode"))
        with on_cores(router_core):
            ours = keep(Router(prefill, decode))
            theirs = keep(VllmRouter(prefill, decode, "--log-level", "warning"))
        ways = {
            "ours": Way(ours.wait_ready().port, completion, [ours]),
            "theirs": Way(theirs.wait_ready("/health").port, completion, [theirs]),
            "direct": Way(decode.port, completion),
        }
        found = relaying.in_turns(
            ways,
            relaying.first_token_ms,
            relaying.flood_chunks_per_second,
            relaying.paced_cpu_us_per_chunk,
        )
        assert not ours.counts(), f"the router recovered from faults: {ours.counts()}"
    return found


def main() -> int:
    first, flood, cpu = measure()
    return report(
        f"The router on one core, median of {ROUNDS} rounds",
        [
            Row(
                "Added to the median first token", first["ours"] - first["direct"], "ms", at_most=2
            ),
            Row("  vllm-router", first["theirs"] - first["direct"], "ms"),
            Row("Chunks relayed", flood["ours"] / 1e3, "k/s"),
            Row("  vllm-router", flood["theirs"] / 1e3, "k/s"),
            Row("  with no router", flood["direct"] / 1e3, "k/s"),
            Row("  ours over vllm-router's", flood["ours"] / flood["theirs"], at_least=0.5),
            Row("CPU per paced chunk", cpu["ours"], "us"),
            Row("  vllm-router", cpu["theirs"], "us"),
            Row("  ours over vllm-router's", cpu["ours"] / cpu["theirs"], at_most=3),
        ],
    )


if __name__ == "__main__":
    sys.exit(main())

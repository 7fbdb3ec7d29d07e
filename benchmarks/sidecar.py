"""The cost of our router and both sidecars together, beside vllm-router's, each side on one core.

Both sides are in front of the same two stand-ins for vLLM, which answer at once.
"""

import os
import secrets
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks import relaying
from benchmarks.instant_vllm import PROMPT_TOKENS
from benchmarks.relaying import FIRST_TOKENS, ROUNDS, STREAMS, Way, on_cores
from benchmarks.report import Row, report
from pdserve_runtime.web.resume import NOTES_HEADER, ORIGIN_HEADER
from pdserve_runtime.web.tracing import CHAT_ROUTE
from tests.support.checkpoints import write_checkpoint
from tests.support.pods import MODEL, Router, VllmRouter
from tests.support.vllm_pods import VllmPod

_MESSAGES = [
    {"role": "system", "content": "Answer from the report, in plain words."},
    {"role": "user", "content": "The sky is clear and the day is long. " * 50},
]
_REQUESTS = (1 + ROUNDS) * (FIRST_TOKENS + STREAMS)  # through each router


class InstantPod(VllmPod):
    """The real sidecar beside the stand-in, which runs on `engine_cores`."""

    def __init__(self, model: Path, role: str, key_file: Path, engine_cores: set[int]) -> None:
        self._engine_cores = engine_cores
        command = Path(__file__).with_name("instant_vllm.py")
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        super().__init__(model, role, command=command, env={"PATH": path}, key_file=key_file)

    def start_engine(self) -> None:
        with on_cores(self._engine_cores):
            super().start_engine()


def chat(chunks: int, pause: float) -> tuple[str, dict[str, Any]]:
    body = {"model": MODEL, "messages": _MESSAGES, "temperature": 0.7, "stream": True}
    return CHAT_ROUTE, body | {"max_tokens": chunks, "user": str(pause)}


def check_hand_offs(router: Router, decode: VllmPod, key: str) -> None:
    """A side that left the prompt to decode, or a stream without notes, would have done less."""
    assert not router.counts(), f"the router recovered from faults: {router.counts()}"
    counters = decode.status().counters
    assert (counters.pulls_done, counters.pulls_failed) == (_REQUESTS, 0), counters
    pulled = decode.engine_metric("prompt_tokens_by_source_total", source="external_kv_transfer")
    assert pulled == 2 * _REQUESTS * PROMPT_TOKENS, "vllm-router left prompts to decode"
    path, body = chat(3, 0)
    assert decode.post(path, **body).status_code == 401, "the pods do not ask for the pod key"
    decode.headers = {"Authorization": f"Bearer {key}", NOTES_HEADER: "1"}
    assert ORIGIN_HEADER in decode.post(path, **body).headers, "the streams cannot be resumed"


def measure(folder: Path) -> list[dict[str, float]]:
    own_core, other_cores = relaying.split_cores()
    model, key_file = write_checkpoint(folder / "model"), folder / "key"
    key_file.write_text(key := secrets.token_hex(32))
    with ExitStack() as stack:
        keep = stack.enter_context
        keep(on_cores(other_cores))
        with on_cores(own_core):
            pods = [
                keep(InstantPod(model, r, key_file, other_cores)) for r in ("prefill", "decode")
            ]
            engines = [SimpleNamespace(url=pod.wait_ready().engine_url) for pod in pods]
            ours = keep(Router(*pods, pod_key_file=str(key_file)))
            theirs = keep(VllmRouter(*engines, "--log-level", "warning"))
        ways = {
            "ours": Way(ours.wait_pods(*pods).port, chat, [ours, *pods]),
            "theirs": Way(theirs.wait_ready("/health").port, chat, [theirs]),
            "direct": Way(pods[1].settings.ports.api, chat),
        }
        found = relaying.in_turns(ways, relaying.first_token_ms, relaying.paced_cpu_us_per_chunk)
        check_hand_offs(ours, pods[1], key)
    return found


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="pdserve-") as folder:
        first, cpu = measure(Path(folder))
    ours, theirs = (first[name] - first["direct"] for name in ("ours", "theirs"))
    return report(
        f"The router and both sidecars on one core, median of {ROUNDS} rounds",
        [
            Row("Added to the median first token", ours, "ms"),
            Row("  vllm-router", theirs, "ms"),
            Row("  ours over vllm-router's", ours / theirs, at_most=1.5),
            Row("CPU per paced chunk", cpu["ours"], "us"),
            Row("  vllm-router", cpu["theirs"], "us"),
            Row("  ours over vllm-router's", cpu["ours"] / cpu["theirs"], at_most=3),
        ],
    )


if __name__ == "__main__":
    sys.exit(main())

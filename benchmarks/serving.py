"""Through router and pods, one core a pod: token gaps under long prompts, and prefix reuse."""

import itertools
import os
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import psutil

from benchmarks import workload
from benchmarks.report import Row, report
from tests.support.pods import ModelPod, Router, events
from tests.support.reference import smollm_folder

STREAMS, STREAM_TOKENS = 4, 200
LONG_PROMPT, LONG_PROMPTS, TRIAL_PROMPTS = 1024, 12, 5
PREFILL_BUSY = 0.7


@dataclass(frozen=True)
class Load:
    gap_p99: float
    first_token: float
    tokens_per_second: float
    first_pod_busy: float


@contextmanager
def deployment(*roles: str) -> Iterator[tuple[Router, psutil.Process]]:
    """Starts a pod for each role, each on its own core. Yields the router and the first engine."""
    with ExitStack() as stack:
        settings = {
            "args": ["--threads=1", "--prefill-chunk=256"],
            "max_length": workload.MAX_LENGTH,
            "cache": {"size_bytes": 1 << 30},
        }
        pods = [stack.enter_context(ModelPod(smollm_folder(), role, **settings)) for role in roles]
        router = stack.enter_context(Router(*pods)).wait_ready()
        for pod, core in zip(pods, sorted(os.sched_getaffinity(0)), strict=False):
            for process in (
                psutil.Process(pod.process.pid),
                pod.child("owner"),
                pod.child("engine"),
            ):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, {core})
        yield router, pods[0].child("engine")


def token_times(router: Router, prompt: list[int], count: int) -> list[float]:
    """Returns the time at which the request left, and then that at which each token came."""
    times = [time.perf_counter()]
    body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    for event in events(router.post(**body, stream=True)):
        assert "error" not in event, event
        times.append(time.perf_counter())
    return times


def first_token(router: Router, prompt: list[int]) -> float:
    sent, first = token_times(router, prompt, 1)
    return first - sent


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)


def run_load(
    router: Router, engine: psutil.Process, prompts: list[list[int]], interval: float
) -> Load:
    stop = threading.Event()

    def stream(index: int) -> list[list[float]]:
        prompt = workload.chat_prompt(f"Tell me story number {index}.")
        answers = []
        while not stop.is_set():
            answers.append(token_times(router, prompt, STREAM_TOKENS)[1:])
        return answers

    with ThreadPoolExecutor(STREAMS + len(prompts)) as pool:
        streams = [pool.submit(stream, index) for index in range(STREAMS)]
        time.sleep(interval)
        start, cpu_before = time.perf_counter(), cpu_seconds(engine)
        arrivals = []
        for prompt in prompts:
            arrivals.append(pool.submit(first_token, router, prompt))
            time.sleep(interval)
        end = time.perf_counter()
        busy = (cpu_seconds(engine) - cpu_before) / (end - start)
        stop.set()
    answers = [answer for stream in streams for answer in stream.result()]
    gaps = [b - a for answer in answers for a, b in itertools.pairwise(answer) if start < b < end]
    first = statistics.median(arrival.result() for arrival in arrivals)
    return Load(float(np.percentile(gaps, 99)), first, len(gaps) / (end - start), busy)


def main() -> int:
    passages = workload.passages(LONG_PROMPT)
    with deployment("prefill", "decode") as (router, engine):
        repeated = list(itertools.islice(passages, 5))
        pairs = [(first_token(router, p), first_token(router, p)) for p in repeated]
        cold, again = (statistics.median(times) for times in zip(*pairs, strict=True))
        # Prefill is slower while the other core works, so a trial under load sets the pace.
        slack = 2 * cold
        trial = run_load(router, engine, list(itertools.islice(passages, TRIAL_PROMPTS)), slack)
        interval = slack * trial.first_pod_busy / PREFILL_BUSY
        prompts = list(itertools.islice(passages, LONG_PROMPTS))
        split = run_load(router, engine, prompts, interval)
    with deployment("decode", "decode") as (router, engine):
        mixed = run_load(router, engine, prompts, interval)

    rows = []
    for name, load in (("1 prefill + 1 decode", split), ("2 pods that do both", mixed)):
        rows += [
            Row(f"{name}: p99 gap", load.gap_p99 * 1e3, "ms"),
            Row(f"{name}: first token of a long prompt", load.first_token * 1e3, "ms"),
            Row(f"{name}: streamed", load.tokens_per_second, "tokens/s"),
        ]
    rows += [
        Row("The prefill pod's core was busy", split.first_pod_busy * 100, "%"),
        Row("p99 gap, split over mixed", split.gap_p99 / mixed.gap_p99, at_most=1 / 3),
        Row("First token of 1,024: cold", cold * 1e3, "ms"),
        Row("First token of 1,024: sent again", again * 1e3, "ms"),
        Row("Again over cold", again / cold, at_most=1 / 8),
    ]
    title = f"{STREAMS} streams, and a 1,024-token prompt every {interval:.1f} s"
    return report(title, rows)


if __name__ == "__main__":
    sys.exit(main())

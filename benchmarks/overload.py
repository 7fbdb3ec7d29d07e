"""Right answers per second, at the best number of clients and at ten times the pods' room."""

import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
import uvloop

from benchmarks.relaying import on_cores, split_cores
from benchmarks.report import Row, report
from benchmarks.turns import Clock, taking_turns
from tests.support.checkpoints import write_checkpoint
from tests.support.pods import ModelPod, Router, counted

BATCH, ROOM = 4, 16
CROWD = 10 * ROOM
PROMPT_TOKENS, ANSWER_TOKENS, PROMPTS = 1000, 250, 8
LEASE_SECONDS = 1  # far less than a wait in the queue, as 30 s is for a real model
ROUNDS, WARM_SECONDS, SECONDS = 3, 3, 18
FIELDS = {"max_tokens": ANSWER_TOKENS, "ignore_eos": True, "temperature": 0}

Answers = list[tuple[list[int], str]]  # each prompt with its right text


class Deployment(NamedTuple):
    prefill: ModelPod
    decode: ModelPod
    routers: list[Router]


class Clients:
    """Each asks in a loop, and waits as `Retry-After` tells it to."""

    def __init__(self, deployment: Deployment, count: int, answers: Answers) -> None:
        self.deployment, self.count, self._answers = deployment, count, itertools.cycle(answers)
        self.found: Counter[str] = Counter()
        self.right_at: list[float] = []
        self.right_by_router = [0] * len(deployment.routers)
        self.longest_wait = 0.0

    async def ask(self, http: aiohttp.ClientSession, number: int, clock: Clock) -> None:
        router = number % len(self.deployment.routers)
        url = f"{self.deployment.routers[router].url}/v1/completions"
        await asyncio.sleep(number / self.count)
        while True:
            prompt, text = next(self._answers)
            sent = time.monotonic()
            async with http.post(url, json={"prompt": prompt} | FIELDS) as response:
                answer = await response.json()
            if response.status == 429:
                self.found["refused"] += 1
                await asyncio.sleep(float(response.headers["Retry-After"]))
            elif response.status == 200 and answer["choices"][0]["text"] == text:
                self.right_at.append(clock())
                self.right_by_router[router] += 1
                self.longest_wait = max(self.longest_wait, time.monotonic() - sent)
            else:
                self.found["wrong"] += 1

    def rate(self, began: float, ended: float) -> float:
        """Answers end a batch at a time, so the time is taken over whole batches."""
        times = [at for at in self.right_at if at > began]
        if (batches := (len(times) - 1) // BATCH) < 1:
            return len(times) / (ended - began)
        seconds = times[batches * BATCH] - times[0]
        # The window's edges hold up to three batches. Any more time there is a stall, and counts.
        return batches * BATCH / max(seconds, ended - began - 3 * seconds / batches)


async def side_by_side(sides: list[Clients]) -> list[float]:
    """Returns each side's right answers per second of its decode pod's turns."""
    decodes = [side.deployment.decode for side in sides]
    before = [decode.status() for decode in decodes]
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
        asyncio.TaskGroup() as group,
    ):
        async with taking_turns(decodes) as clocks:
            tasks = [
                group.create_task(side.ask(http, number, clock))
                for side, clock in zip(sides, clocks, strict=True)
                for number in range(side.count)
            ]
            await asyncio.sleep(WARM_SECONDS)
            began = [clock() for clock in clocks]
            await asyncio.sleep(SECONDS)
            rates = [s.rate(at, clock()) for s, at, clock in zip(sides, began, clocks, strict=True)]
        # This is read before the clients leave, since a router then withdraws their leases.
        for side, status in zip(sides, before, strict=True):
            side.found["computed twice"] += counted(side.deployment.decode, status).pulls_failed
        for task in tasks:
            task.cancel()
    return rates


def deploy(stack: ExitStack, model: Path, cores: set[int], *decode_flags: str) -> Deployment:
    """Starts the decode pod on `cores`, and all else on the caller's."""
    flags = ["--threads=1", "--prefix-cache=false", f"--lease-seconds={LEASE_SECONDS}"]

    def pod(role: str, *args: str) -> ModelPod:
        sizes = {"max_sequences": BATCH, "cache": {"size_bytes": 64 << 20}}
        return stack.enter_context(ModelPod(model, role, args=[*flags, *args], **sizes))

    prefill = pod("prefill")
    with on_cores(cores):
        decode = pod("decode", *decode_flags)
    routers = [stack.enter_context(Router(prefill, decode)) for _ in range(2)]
    return Deployment(prefill, decode, [router.wait_ready() for router in routers])


def measure(stack: ExitStack) -> list[Row]:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    model = write_checkpoint(folder, max_position_embeddings=2048)
    # The decode pods take turns on a core of their own, as they would not share one with clients.
    decode_core, other_cores = split_cores()
    stack.enter_context(on_cores(other_cores))
    bounded = deploy(stack, model, decode_core, f"--max-waiting={ROOM - BATCH}")
    deep = deploy(stack, model, decode_core)
    draw = random.Random(0)
    prompts = [draw.choices(range(256), k=PROMPT_TOKENS) for _ in range(PROMPTS)]
    answers = [(one, deep.routers[0].complete(one, **FIELDS)["text"]) for one in prompts]

    # Each case runs beside the other deployment, which has the usual load of ROOM clients.
    cases = [(bounded, 2 * BATCH, deep), (bounded, CROWD, deep), (deep, CROWD, bounded)]
    ratios: list[list[float]] = [[] for _ in cases]
    usual_rates, busy_shares, all_clients = [], [], []
    for (tried, clients, other), found in [*zip(cases, ratios, strict=True)] * ROUNDS:
        sides = [Clients(tried, clients, answers), Clients(other, ROOM, answers)]
        psutil.cpu_percent(percpu=True)
        rate, usual_rate = uvloop.run(side_by_side(sides))
        percents = psutil.cpu_percent(percpu=True)
        busy_shares.append(statistics.mean(percents[core] for core in other_cores) / 100)
        found.append(rate / usual_rate)
        usual_rates.append(usual_rate)
        all_clients += sides
        for side in sides:
            side.deployment.decode.wait_idle()

    few, crowded, queued = map(statistics.median, ratios)
    peak = max(1, few, crowded, queued)
    totals = sum((one.found for one in all_clients), Counter())
    by_router = [one.right_by_router for one in all_clients if one.found["refused"]]
    served = [sum(counts) for counts in zip(*by_router, strict=True)]
    longest_wait = max(one.longest_wait for one in all_clients)
    expired = sum(one.prefill.status().counters.leases_expired for one in (bounded, deep))
    return [
        Row("Right answers at the peak", peak * statistics.median(usual_rates), "/s"),
        Row(f"{CROWD} clients and room for {ROOM}, over the peak", crowded / peak, at_least=0.9),
        Row("  requests refused", totals["refused"]),
        Row("  the smaller router's share of the answers", min(served) / sum(served)),
        Row(f"{CROWD} clients that all queue, over the peak", queued / peak, at_least=0.9),
        Row("  the longest wait for an answer, over the lease", longest_wait / LEASE_SECONDS),
        # A crowd that used up this core would slow both sides, and the ratios would not show it.
        Row("Highest use of the core of routers and prefill", max(busy_shares), at_most=0.9),
        Row("Largest difference between rounds", max(max(one) - min(one) for one in ratios)),
        Row("Prompts computed twice", totals["computed twice"], at_most=0),
        Row("Leases that expired", expired, at_most=0),
        Row("Wrong answers and errors", totals["wrong"], at_most=0),
    ]


def main() -> int:
    with ExitStack() as stack:
        return report(f"Overload, through two routers, median of {ROUNDS} rounds", measure(stack))


if __name__ == "__main__":
    sys.exit(main())

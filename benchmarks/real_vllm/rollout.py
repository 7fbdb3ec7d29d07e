"""A rollout under load to other weights of the same shape, at the same path.

All four pods name one revision, so only their fingerprints keep them apart.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from benchmarks.real_vllm import answers
from benchmarks.real_vllm.answers import RefusedError, Tokens, is_own
from benchmarks.real_vllm.engines import Engines, Pod
from benchmarks.report import Row, report
from pdserve_runtime.contract import DRAIN_ROUTE
from tests.support.pods import Router, VllmRouter, counted
from tests.support.vllm_pods import canary
from tests.support.waiting import wait_for

CLIENTS = 4
ANSWERS_IN_A_STAGE = 8
_STAGE_SECONDS = 600

Pair = tuple[Pod, Pod]


class Load:
    """Clients that each send one request after another. Every second client streams."""

    def __init__(self, url: str, prompts: list[str]) -> None:
        self._url, self._prompts, self._stop = url, prompts, threading.Event()
        self.got: list[tuple[str, Tokens | None]] = []  # None is a lost answer

    @contextmanager
    def running(self) -> Iterator["Load"]:
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = pool.map(self._client, range(CLIENTS))
            try:
                yield self
            finally:
                self._stop.set()
                list(clients)

    def wait_answers(self, count: int = ANSWERS_IN_A_STAGE) -> None:
        goal = len(self.got) + count
        wait_for(lambda: len(self.got) >= goal, f"{count} answers", _STAGE_SECONDS)

    def _client(self, number: int) -> None:
        for prompt in itertools.islice(itertools.cycle(self._prompts), number, None):
            if self._stop.is_set():
                return
            try:
                (answer,) = answers.ask(self._url, answers.request(prompt, stream=number % 2 == 1))
            except (RefusedError, TimeoutError) as error:
                print(f"an answer was lost: {error}")
                answer = None
            self.got.append((prompt, answer))

    def tally(self, old: Pod, new: Pod) -> Counter[str]:
        def kind(prompt: str, answer: Tokens | None) -> str:
            if answer is None:
                return "lost"
            if is_own(old, prompt, answer):
                return "old"
            return "new" if is_own(new, prompt, answer) else "neither"

        return Counter(kind(*one) for one in self.got)


def roll(old: Pair, new: Pair, prompts: list[str]) -> tuple[Load, int]:
    """Also returns the number of hand-offs."""
    for pod in new:  # a new pod joins when its sidecar starts, beside an engine that is up
        pod.stop_supervisor()
    before = old[1].status()
    with Router(*old, *new) as router, ExitStack() as gone:
        with Load(router.wait_pods(*old).url, prompts).running() as load:
            load.wait_answers()
            for pod in new:
                pod.start_supervisor()
                pod.wait_ready()
                load.wait_answers()
            assert canary(*new).error is None
            for pod in old:
                assert pod.post(DRAIN_ROUTE).text == "0 requests left\n"
                handed_off = counted(pod, before).pulls_done  # decode's count, which is last, stays
                # The engine must judge answers later, so it is frozen where a pod's would end.
                pod.stop_supervisor()
                gone.enter_context(pod.frozen())
                load.wait_answers()
        print(f"The router's recoveries: {router.counts() or 'none'}")
    for pod in old:
        pod.start_supervisor()
    return load, handed_off + new[1].status().counters.pulls_done


def mix(old: Pair, new: Pair, prompts: list[str]) -> Load:
    """The middle of the rollout behind vllm-router, which knows nothing of weights."""
    first = [SimpleNamespace(url=pod.engine_url) for pod in old]
    others = ["--prefill", new[0].engine_url, "--decode", new[1].engine_url]
    with (
        VllmRouter(*first, *others, "--policy", "random") as router,
        Load(router.wait_ready("/health").url, prompts).running() as load,
    ):
        load.wait_answers(2 * ANSWERS_IN_A_STAGE)
    return load


def run(engines: Engines) -> int:
    old, new = (tuple(engines.ready(f"{one} prefill", f"{one} decode")) for one in ("old", "new"))
    prompts = answers.telling_prompts(old, new)
    theirs = mix(old, new, prompts).tally(old[1], new[1])
    load, handed_off = roll(old, new, prompts)
    ours = load.tally(old[1], new[1])
    references = {(p, answers.reference(pair[1], p)) for p in prompts for pair in (old, new)}
    return report(
        f"A rollout to other weights, with {CLIENTS} clients and {len(prompts)} prompts",
        [
            Row("Answers", ours.total()),
            Row("  handed off", handed_off, at_least=ours.total() / 2),
            Row("  the old model's", ours["old"], at_least=ANSWERS_IN_A_STAGE),
            Row("  the new model's", ours["new"], at_least=ANSWERS_IN_A_STAGE),
            Row("  token for token a reference", sum(one in references for one in load.got)),
            Row("  neither model's", ours["neither"], at_most=0),
            Row("  lost", ours["lost"], at_most=0),
            Row("Answers of vllm-router, with all four engines up", theirs.total()),
            Row("  neither model's", theirs["neither"]),
            Row("  lost", theirs["lost"]),
        ],
    )

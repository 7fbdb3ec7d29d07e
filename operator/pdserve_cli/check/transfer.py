"""Tests by the pods' counters that a prompt's KV crossed, and reads how fast.

The counters take in other clients' requests too. But each prompt that should cross and does not is
counted, by its decode pod or by its router. So if neither counts one meanwhile, ours has crossed.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rich.filesize import decimal

from pdserve_cli.check.client import Client, Prompt
from pdserve_cli.check.target import ModelPod
from pdserve_cli.check.verdicts import Outcome, Verdict, count, failed, not_proved, proved
from pdserve_cli.status.cluster import PodError
from pdserve_cli.status.report import pull_speed
from pdserve_operator.objects import name_of
from pdserve_runtime.contract import ADMIN_PORT, IN_TURN, Counters, RouterStatus

_TRIES = 3
_LAG_SECONDS = 3  # a supervisor reads a stock engine's counters only now and then
_PATIENCE_SECONDS = 10  # on a busy node it reads them later still


@dataclass(frozen=True)
class Reading:
    decodes: list[ModelPod]
    router: RouterStatus
    is_whole: bool  # whether the router uses no pod beside those that were asked


@dataclass(frozen=True)
class Window:
    """What the decode pods and the router counted while one prompt of ours was served."""

    prompt_tokens: int
    moved: Counters
    left_to_decode: int
    pods_changed: bool

    @property
    def covers_prompt(self) -> bool:
        # Decode computes the end of a prompt itself, and some models more of it than others.
        return (
            self.moved.pulls_done > 0 and self.moved.prompt_tokens_pulled >= self.prompt_tokens / 2
        )


def window_between(before: Reading, after: Reading, prompt_tokens: int) -> Window:
    def total(reading: Reading, counter: str) -> int:
        return sum(getattr(pod.status.counters, counter) for pod in reading.decodes)

    caches = [{pod.cache.incarnation for pod in one.decodes} for one in (before, after)]
    moved = {name: total(after, name) - total(before, name) for name in Counters.model_fields}
    return Window(
        prompt_tokens,
        Counters(**moved),
        left_to_decode=after.router.counters.recomputes - before.router.counters.recomputes,
        pods_changed=caches[0] != caches[1] or not (before.is_whole and after.is_whole),
    )


def judge(window: Window) -> Outcome:
    moved, ours = window.moved, f"a prompt of {window.prompt_tokens} tokens"
    if window.pods_changed:
        return not_proved("pods came, went or fell silent meanwhile, so counters are missing")
    if moved.pulls_failed:
        pulls = count(moved.pulls_done + moved.pulls_failed, "pull")
        return failed(
            f"{moved.pulls_failed} of {pulls} failed, and were recomputed; see decode's log"
        )
    if not window.covers_prompt:
        why = ", since no prefill pod could serve" if window.left_to_decode else ""
        return failed(f"for {ours}, decode pods pulled {moved.prompt_tokens_pulled}{why}")
    if window.left_to_decode:
        left = count(window.left_to_decode, "prompt")
        return not_proved(f"KV crosses, but the router left {left} to decode, perhaps ours")
    pulled = f"{moved.prompt_tokens_pulled} tokens in {count(moved.pulls_done, 'pull')}"
    return proved(f"while {ours} was served, decode pods pulled {pulled}, and recomputed none")


def transfer_outcomes(client: Client, prompt: Prompt, pods: list[ModelPod]) -> Iterator[Outcome]:
    abilities = [pod.status.abilities for pod in pods]
    if not any(able.decodes_alone for able in abilities):
        client.ask(prompt.renewed())
        yield proved("a prompt was answered, and these decode pods cannot compute one themselves")
    elif not any(pod.status.role == "prefill" for pod in pods):
        yield not_proved("no prefill pod is Ready, so decode pods compute every prompt")
    elif any(able.dispatch != IN_TURN for able in abilities):
        yield not_proved("only some of these pods count their transfers")
    elif len(prompt.text) < (least := client.target.min_handoff_chars):
        yield not_proved(f"the model takes no prompt as long as router.minHandoffChars, {least}")
    else:
        lag = 0 if all(able.embedded for able in abilities) else _LAG_SECONDS
        yield from best_of(
            judge(_watch_one_prompt(client, prompt.renewed(), lag)) for _ in range(_TRIES)
        )


def best_of(tries: Iterable[Outcome]) -> list[Outcome]:
    """Stops at a proof. One failure may be another client's, so alone it is only mentioned."""
    doubts: list[Outcome] = []
    for outcome in tries:
        if outcome.verdict is Verdict.PROVED:
            failures = [one.text for one in doubts if one.verdict is Verdict.FAILED]
            return [outcome, *(not_proved(f"in an earlier try, {text}") for text in failures)]
        doubts.append(outcome)
    return [max(reversed(doubts), key=lambda one: one.verdict is Verdict.FAILED)]


def _watch_one_prompt(client: Client, prompt: Prompt, lag: float) -> Window:
    time.sleep(lag)
    before = _read(client)
    prompt_tokens = client.ask(prompt, tokens=2).prompt_tokens
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        time.sleep(lag)
        window = window_between(before, _read(client), prompt_tokens)
        is_explained = window.covers_prompt or window.moved.pulls_failed or window.left_to_decode
        if is_explained or not lag or time.monotonic() > deadline:
            return window


def _read(client: Client) -> Reading:
    pods, _ = client.target.ask_model_pods()
    try:
        reply = client.target.cluster.ask(client.pod, "/status", port=ADMIN_PORT)
        router = RouterStatus.model_validate_json(reply.body)
    except (PodError, ValueError) as error:
        raise PodError(f"cannot read the counters of {name_of(client.pod)}: {error}") from error
    used = {address.rpartition(":")[0].strip("[]") for address in router.pods}
    asked = {address["ip"] for one in pods for address in one.pod["status"].get("podIPs", [])}
    return Reading([pod for pod in pods if pod.status.role == "decode"], router, used <= asked)


def speed_outcomes(pods: list[ModelPod]) -> Iterator[Outcome]:
    """Gives each pod its own line, since one pod alone may have fallen back to a slow path."""
    timed = [(pod, speed) for pod in pods if (speed := pull_speed(pod.status.counters))]
    for pod, speed in timed:
        counters = pod.status.counters
        size = decimal(counters.bytes_pulled // max(counters.pulls_done, 1))
        pulls = f"{count(counters.pulls_done, 'pull')} of {size} on average"
        yield proved(f"{pod.name}: {decimal(speed)}/s over {pod.cache.transport}, in {pulls}")
    if not timed:
        yield not_proved("no decode pod has timed a transfer")

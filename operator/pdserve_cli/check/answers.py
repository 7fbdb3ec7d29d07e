"""Tests what clients get: whole and streamed answers, a planted code, and each adapter."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pdserve_cli.check.client import Client, Prompt, RejectedError
from pdserve_cli.check.target import ModelPod
from pdserve_cli.check.verdicts import Outcome, count, failed, not_proved, proved
from pdserve_cli.status.cluster import PodError

# Other requests in a batch change the rounding, so one greedy answer may differ from the next.
_TRIES = 3
_LONG_ANSWER = 512  # tokens, for a model that reasons first


def router_outcomes(client: Client, prompt: Prompt) -> Iterator[Outcome]:
    routers, answered = client.target.routers, 0
    for router in routers:
        try:
            replace(client, pod=router).ask(prompt.renewed(), tokens=2)
            answered += 1
        except PodError as error:
            yield failed(str(error))
    if answered:
        yield proved(f"{answered} of {count(len(routers), 'router')} answered for {client.model}")


def stream_outcomes(client: Client, prompt: Prompt, *, revisions: int) -> Iterator[Outcome]:
    for _ in range(_TRIES):
        prompt = prompt.renewed()
        whole, streamed = (client.ask(prompt, stream=stream).text for stream in (False, True))
        # An engine's reasoning parser may trim a whole answer, and not a stream.
        if "".join(whole.split()) == "".join(streamed.split()):
            if whole.strip():
                yield proved(f"a stream gave the text of a whole answer: {_quoted(whole)}")
            else:
                yield not_proved("a whole answer and a stream were both empty")
            return
    told = f"{_TRIES} streams differed from whole answers: {_quoted(streamed)}, {_quoted(whole)}"
    if revisions > 1:
        yield not_proved(f"{told}; but {revisions} revisions serve")
    elif prompt.code in whole and prompt.code in streamed:
        yield not_proved(f"{told}; but both are right, and a busy batch can change the wording")
    else:
        yield failed(told)


def recall_outcomes(client: Client, prompt: Prompt, decode: ModelPod) -> Iterator[Outcome]:
    """Tests the content of the KV. A decode pod that computes the prompt itself is the control."""
    has_control = decode.status.abilities.decodes_alone

    def answer_without_code(asked: Client, *, stream: bool) -> str | None:
        answer = asked.ask(prompt, stream=stream)
        # A long answer takes a CPU pod minutes, so it is asked for only where it may matter.
        may_need_more = answer.is_cut and (answer.has_reasoning or not has_control)
        if prompt.code not in answer.text and may_need_more:
            with suppress(RejectedError):  # the model's length may leave no room for more
                answer = asked.ask(prompt, stream=stream, tokens=_LONG_ANSWER)
        return None if prompt.code in answer.text else answer.text

    for misses in range(_TRIES):
        prompt = prompt.renewed()
        wrong = answer_without_code(client, stream=False)
        if wrong is None:
            wrong = answer_without_code(client, stream=True)
        if wrong is None and misses:
            yield not_proved(f"the code came back only at try {misses + 1}; run the check again")
            return
        if wrong is None:
            yield proved("a code at the start of the prompt came back, whole and streamed")
            return
        told = f"the code {prompt.code} at the start of the prompt came back as {_quoted(wrong)}"
        if not has_control:
            yield failed(f"{told}, so the KV is wrong or the model cannot repeat a code")
            return
        if not isinstance(key := client.target.pod_key, bytes):
            yield not_proved(f"{told}; to ask a decode pod alone takes the pod key: {key}")
            return
        alone = replace(client, pod=decode.pod, key=key)
        if answer_without_code(alone, stream=False) is not None:
            yield not_proved("this model does not repeat a code, even with no transfer")
            return
    yield failed(f"{told}; {decode.name} alone was right in each of {_TRIES} such tries")


def adapter_outcomes(client: Client, prompt: Prompt, pods: list[ModelPod]) -> Iterator[Outcome]:
    for name in sorted({name for pod in pods for name in pod.status.adapters}):
        try:
            answer = replace(client, model=name).ask(prompt.renewed())
            yield proved(f"{name} answered {_quoted(answer.text)}")
        except PodError as error:
            yield failed(f"{name}: {error}")


def _quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:60]}...")

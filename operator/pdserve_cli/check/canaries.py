"""Has every pair of a prefill and a decode pod move a canary, as the operator has some do."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Literal, TypeVar

from pydantic import BaseModel, ValidationError

from pdserve_cli.check.client import refusal
from pdserve_cli.check.state import by_revision
from pdserve_cli.check.target import ModelPod, Target
from pdserve_cli.check.verdicts import Outcome, count, failed, not_proved, proved
from pdserve_cli.status.cluster import PodError, side_by_side
from pdserve_runtime.contract import (
    CANARY_OFFER_ROUTE,
    CANARY_PULL_ROUTE,
    CANARY_SECONDS,
    CanaryOffer,
    CanaryResult,
)

_CALL_SECONDS = CANARY_SECONDS + 10

Pod = TypeVar("Pod")
Message = TypeVar("Message", bound=BaseModel)


def rounds(prefills: list[Pod], decodes: list[Pod]) -> Iterator[list[tuple[Pod, Pod]]]:
    """Every pair once, in rounds that give no pod two canaries at a time."""
    size = max(len(prefills), len(decodes))
    for shift in range(size):
        places = ((pod, (index + shift) % size) for index, pod in enumerate(prefills))
        yield [(pod, decodes[place]) for pod, place in places if place < len(decodes)]


def canary_outcomes(target: Target, pods: list[ModelPod]) -> Iterator[Outcome]:
    for revision, group in by_revision(pods).items():
        prefills = [pod for pod in group if pod.status.role == "prefill"]
        decodes = [pod for pod in group if pod.status.role == "decode"]
        if not (prefills and decodes):
            yield not_proved(f"revision {revision} has no Ready pair of prefill and decode")
        elif not all(pod.status.abilities.moves_canary for pod in group):
            yield not_proved(f"the pods of revision {revision} cannot move a canary")
        elif not isinstance(key := target.pod_key, bytes):
            yield not_proved(f"a canary needs the pod key: {key}")
        else:
            passed = 0
            for pairs in rounds(prefills, decodes):
                seconds = len(pairs) * (target.seconds + 2 * _CALL_SECONDS)
                for outcome in side_by_side(partial(_try, target, key), pairs, seconds):
                    if outcome is True:
                        passed += 1
                    else:
                        yield outcome or failed(f"a pair gave no result in {seconds:g} s")
            if passed:
                total = count(len(prefills) * len(decodes), "pair")
                yield proved(f"{passed} of {total} of revision {revision} passed it just now")


def _try(target: Target, key: bytes, pair: tuple[ModelPod, ModelPod]) -> Outcome | Literal[True]:
    def call(pod: ModelPod, route: str, body: str, kind: type[Message]) -> Message:
        reply = target.cluster.ask(pod.pod, route, post=body, key=key, seconds=_CALL_SECONDS)
        if reply.status != 200:
            raise PodError(f"{pod.name} {refusal(reply)}")
        try:
            return kind.model_validate_json(reply.body)
        except ValidationError as error:
            raise PodError(f"{pod.name} gave an answer that is no {kind.__name__}") from error

    (prefill, decode), deadline = pair, time.monotonic() + target.seconds
    title = f"from {prefill.name} to {decode.name}"
    while True:
        try:
            offer = call(prefill, CANARY_OFFER_ROUTE, "", CanaryOffer)
            began = time.monotonic()
            result = call(decode, CANARY_PULL_ROUTE, offer.model_dump_json(), CanaryResult)
        except PodError as error:
            return failed(f"{title}: {error}")
        if not result.error:
            return not_proved(f"{title}: {result.unchecked}") if result.unchecked else True
        # A busy pod gives up on a pull while the canary still waits in its queue.
        if not began + CANARY_SECONDS <= time.monotonic() < deadline:
            return failed(f"{title}: {result.error[:500]}")

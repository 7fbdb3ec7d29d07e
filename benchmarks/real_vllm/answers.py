"""Asks for greedy answers, and tells whether one is a model's own.

Rounding depends on the batch, and can tip a close choice of token. So an answer that
differs from the reference is scored by the model, which must rate each token nearly its best.
"""

import functools
import json
import secrets
from collections import defaultdict

import requests

from benchmarks.real_vllm.engines import Pod
from pdserve_runtime.web.bodies import Json
from pdserve_runtime.web.handoff import TRANSFER_FIELD
from pdserve_runtime.web.tracing import TEXT_ROUTE
from tests.support.pods import MODEL

TOKENS = 12
NEAR_TIE = 0.4  # in logprob
_PASSAGES = (
    "The old lighthouse keeper climbed the stairs one last time, and at the top he found",
    "To bake good bread at home you need only four things, and the most important of them is",
    "In 1854 a doctor in London drew a map of every death from cholera, which showed that",
    "Dear Maria, I am sorry that I missed your concert on Friday. The reason is that",
    "A compiler reads a program twice. On the first pass it collects names, and on the second it",
    "The river had risen all night, so the farmer woke his two daughters and told them to",
    "Bees tell each other where flowers are by dancing. A scientist who watched them noticed",
    "When the train stopped in the middle of the desert, the only passenger got out and",
    "Our shop will be closed next week. Customers who have ordered a bicycle should",
    "The judge read the letter aloud, put down her glasses, and asked the witness whether",
    "Mars is cold and dry today, but the rocks that the rover has drilled suggest that",
    "My grandmother never threw anything away. In her attic we discovered",
)
_ENOUGH_PROMPTS = 4

Tokens = tuple[int, ...]


class RefusedError(Exception):
    """The client was told that it has no answer."""


def request(prompt: str | list[str] | list[int], **fields: object) -> Json:
    """Under a salt of its own, a request finds no KV that an earlier one left."""
    body = {"model": MODEL, "prompt": prompt, "temperature": 0, "max_tokens": TOKENS}
    body |= {"ignore_eos": True, "return_token_ids": True, "cache_salt": secrets.token_hex(8)}
    return body | fields


def ask(url: str, body: Json, seconds: float = 240) -> list[Tokens]:
    """Each choice's tokens. Raises a TimeoutError after a silence of `seconds`."""
    try:
        response = requests.post(url + TEXT_ROUTE, json=body, timeout=seconds)
    except requests.RequestException as error:
        is_silence = "timed out" in str(error)  # within a body, it has no class of its own
        raise (TimeoutError if is_silence else RefusedError)(str(error)) from error
    if not response.ok:
        raise RefusedError(f"{response.status_code}: {response.text[:200]}")
    parts = [response.text]
    if body.get("stream"):
        parts = [x[5:] for x in response.content.split(b"\n") if x.startswith(b"data: {")]
    choices: dict[int, Tokens] = defaultdict(tuple)
    for part in map(json.loads, parts):
        if "error" in part:
            raise RefusedError(str(part["error"]))
        for choice in part["choices"]:
            choices[choice["index"]] += tuple(choice["token_ids"])
    return [choices[index] for index in sorted(choices)]


@functools.cache
def reference(decode: Pod, prompt: str) -> Tokens:
    return ask(decode.engine_url, request(prompt))[0]


@functools.cache
def shortfall(decode: Pod, prompt: str, answer: Tokens) -> float:
    """The most by which the engine, alone, rates a token of the answer below its best there."""
    if answer == reference(decode, prompt):
        return 0
    if len(answer) != TOKENS:
        return float("inf")
    whole = [*decode.ask_engine("/tokenize", prompt=prompt).json()["tokens"], *answer]
    scored = decode.ask_engine(**request(whole, max_tokens=1, prompt_logprobs=1))
    scored.raise_for_status()
    places = scored.json()["choices"][0]["prompt_logprobs"][-TOKENS:]
    return max(
        max(one["logprob"] for one in place.values()) - place[str(token)]["logprob"]
        for token, place in zip(answer, places, strict=True)
    )


def is_own(decode: Pod, prompt: str, answer: Tokens) -> bool:
    return shortfall(decode, prompt, answer) <= NEAR_TIE


@functools.cache
def telling_prompts(old: tuple[Pod, Pod], new: tuple[Pod, Pod]) -> list[str]:
    """Prompts whose answer from a mixed pair, in either order, is far from both models'."""

    def tells(prompt: str) -> bool:
        crossed = (_across(p, d, prompt) for p, d in ((new[0], old[1]), (old[0], new[1])))
        pairs = ((decode, answer) for answer in crossed for decode in (old[1], new[1]))
        return not is_own(old[1], prompt, reference(new[1], prompt)) and all(
            shortfall(decode, prompt, answer) > 1.5 * NEAR_TIE for decode, answer in pairs
        )

    found = []
    for prompt in filter(tells, _PASSAGES):
        found.append(prompt)
        if len(found) == _ENOUGH_PROMPTS:
            break
    assert len(found) >= 2, "too few prompts tell a mixed pair from the two models"
    return found


def _across(prefill: Pod, decode: Pod, prompt: str) -> Tokens:
    body = request(prompt)
    leg = body | {"max_tokens": 1, TRANSFER_FIELD: {"do_remote_decode": True}}
    params = prefill.ask_engine(**leg).json()[TRANSFER_FIELD]
    return ask(decode.engine_url, body | {TRANSFER_FIELD: params})[0]

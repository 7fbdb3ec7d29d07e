"""Carries a plain text stream on, as a request whose prompt ends with the tokens already sent."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from pdserve_runtime.contract.vllm import agreed_flags, flags_in
from pdserve_runtime.sidecar.engine_api import EngineApi
from pdserve_runtime.sidecar.fields import as_list
from pdserve_runtime.sidecar.vllm.answers import tokens_digest
from pdserve_runtime.sidecar.vllm.fields import can_hand_off
from pdserve_runtime.web.bodies import Json
from pdserve_runtime.web.errors import HttpError
from pdserve_runtime.web.handoff import TRANSFER_FIELD
from pdserve_runtime.web.resume import STREAM_LOST, Origin, Sent

_TOKENIZED = (
    *("model", "messages", "prompt", "add_special_tokens", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message"),
)
_LIMITS = ("max_tokens", "max_completion_tokens", "min_tokens")
# These fields mean the same when output has become prompt. Any other may hold state in the engine,
# as a stop string, a penalty on the output, a grammar and a tool parser do.
_STATELESS = frozenset(
    {*_TOKENIZED, *_LIMITS, "n", "stream", "stream_options", "return_token_ids", "cache_salt"}
    | {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias"}
    | {"stop_token_ids", "allowed_token_ids", "ignore_eos", "skip_special_tokens"}
    | {"user", "priority", "session_id", "stream_interval"}
)
_ZERO_IS_SET = ("logprobs", "seed", "thinking_token_budget", "truncate_prompt_tokens")
_STATEFUL_FLAGS = ("--reasoning-parser", "--logits-processors", "--structured-outputs-config")
_STATEFUL_DEFAULTS = ("max_new_tokens", "presence_penalty", "frequency_penalty")
_COMPLETION_TOKENS = 16  # max_tokens of a completion that leaves it out
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_TAIL_TOKENS = 16
_MOST_TAKEN_BACK = 8


class Resumed(NamedTuple):
    origin: Origin
    prompt_tokens: int  # in the client's own prompt
    sent_tokens: int  # those that stand
    taken_back: int  # those that ended within a character, so that the client has no text of them
    prompt_digest: str  # of the prompt and the sent tokens together


class Tokenized(msgspec.Struct):
    tokens: list[int]
    max_model_len: int


class _Text(msgspec.Struct):
    prompt: str


def engine_resumes(words: Sequence[str], model_folder: str) -> bool:
    """Whether a run's own settings leave plain requests with no state but their tokens."""
    if any(flag.may_be(name) for flag in flags_in(words) for name in _STATEFUL_FLAGS):
        return False
    flags = agreed_flags(words)
    folders = model_folder, flags.get("--generation-config", model_folder)
    files = [Path(folder, "generation_config.json") for folder in folders]
    defaults = str(flags) + "".join(f.read_text(errors="replace") for f in files if f.is_file())
    return not any(name in defaults for name in _STATEFUL_DEFAULTS)


def is_resumable(body: Json) -> bool:
    given = {
        field
        for field, value in body.items()
        if value or (field in _ZERO_IS_SET and value is not None and value is not False)
    }
    if body.get("temperature") == 0:
        given.discard("seed")
    return given <= _STATELESS and not {"messages", "prompt"} <= body.keys() and can_hand_off(body)


async def resumed_body(
    api: EngineApi, body: Json, origin: Origin, sent: dict[int, Sent], adapters: Collection[str]
) -> tuple[Json, Resumed]:
    if sent.keys() != {0} or not is_resumable(body):
        raise _lost("it is not a plain text stream")
    if origin.model in adapters:  # the router leaves out the name, which it takes for the model's
        body = body | {"model": origin.model}
    prompt, tokens = await _prompt_of(api, body), sent[0].tokens
    if tokens_digest(prompt) != origin.prompts_digest:
        raise _lost("this pod makes other tokens of the prompt")
    kept = tokens[: await _whole_characters(api, tokens)]
    if kept != tokens and body.get("return_token_ids"):
        raise _lost("it broke off within a character")

    is_chat = "messages" in body
    body = body if is_chat else {"max_tokens": _COMPLETION_TOKENS} | body
    limits = {name: max(0, int(body[name]) - len(kept)) for name in _LIMITS if body.get(name)}
    whole = prompt + kept
    given = {TRANSFER_FIELD: {"prompt_token_ids": whole}} if is_chat else {"prompt": whole}
    resumed = Resumed(origin, len(prompt), len(kept), len(tokens) - len(kept), tokens_digest(whole))
    return body | limits | given, resumed


async def _prompt_of(api: EngineApi, body: Json) -> list[int]:
    fields = {field: body[field] for field in _TOKENIZED if body.get(field) is not None}
    match as_list(fields.get("prompt")):
        case [str(text)]:
            fields["prompt"] = text
        case [list(tokens)] | ([int(), *_] as tokens):
            return tokens
    return (await api.ask("/tokenize", fields, Tokenized)).tokens


async def _whole_characters(api: EngineApi, tokens: list[int]) -> int:
    """How many of the tokens have given their text. vLLM holds back those of a broken character."""
    for count in range(len(tokens), len(tokens) - _MOST_TAKEN_BACK, -1):
        tail = tokens[:count][-_TAIL_TOKENS:]
        text = (await api.ask("/detokenize", {"tokens": tail}, _Text)).prompt if tail else ""
        if _BROKEN in text.strip(_BROKEN):
            break
        if not text.endswith(_BROKEN):
            return count
    raise _lost("its last tokens are not valid text")


def _lost(cause: str) -> HttpError:
    return HttpError(409, f"the stream's pod is lost, and {cause}", code=STREAM_LOST)

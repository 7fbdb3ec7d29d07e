"""The request fields that we read. Unknown ones are ignored; a feature we lack is refused."""

import re
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from pdserve_runtime.web.bodies import Count
from pdserve_runtime.web.errors import HttpError

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_BIASES = 1024
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=1024)]

# Fields that must not be ignored: the feature that each asks for, and its harmless values.
_LACKING: dict[str, tuple[str, tuple[object, ...]]] = {
    "tools": ("tools", ()),
    "functions": ("tools", ()),
    "tool_choice": ("tools", ("none", "auto")),
    "response_format": ("JSON mode and JSON schema", ({"type": "text"},)),
    "structured_outputs": ("structured outputs", ()),
    "guided_json": ("structured outputs", ()),
    "guided_regex": ("structured outputs", ()),
    "guided_choice": ("structured outputs", ()),
    "guided_grammar": ("structured outputs", ()),
    "modalities": ("audio", (["text"],)),
    "audio": ("audio", ()),
    "echo": ("echo", ()),
    "suffix": ("insertion", ()),
    "best_of": ("best_of", (1,)),
    "use_beam_search": ("beam search", ()),
    "continue_final_message": ("continuing a message", ()),
    "chat_template": ("templates sent with a request", ()),
}


class StreamOptions(Struct):
    include_usage: bool | None = None


class GenerationRequest(Struct, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = ""
    stop_token_ids: Annotated[list[Count], Meta(max_length=MAX_STOPS)] = []
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1
    top_k: Annotated[int, Meta(ge=-1, le=1 << 31)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1
    logit_bias: Annotated[dict[Count, Bias], Meta(max_length=MAX_BIASES)] = {}
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    cache_salt: str | None = None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | list[str | Count | list[Count]]
    logprobs: Alternatives | bool = False
    add_special_tokens: bool = True


class Part(Struct):
    type: str
    text: str | None = None


class ChatMessage(Struct):
    role: str
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None

    def for_template(self) -> dict[str, Any]:
        if self.tool_calls or self.role in ("tool", "function"):
            raise _lacking("messages", "tools")
        parts = self.content if isinstance(self.content, list) else [Part("text", self.content)]
        for part in parts:
            if part.type != "text":
                raise _lacking("messages", f"content parts of type {part.type[:40]}")
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text or "" for part in parts),
        }
        return message | ({"name": self.name} if self.name else {})


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}


Kind = TypeVar("Kind", bound=GenerationRequest)


def parse_request(body: dict[str, Any], kind: type[Kind]) -> Kind:
    for field, (feature, harmless) in _LACKING.items():
        if body.get(field) and body[field] not in harmless:
            raise _lacking(field, feature)
    if body.get("prompt_logprobs") is not None:  # even 0 asks for the logprob of each prompt token
        raise _lacking("prompt_logprobs", "prompt logprobs")
    # Clients send null for "use the default".
    given = {field: value for field, value in body.items() if value is not None}
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)|field `(\w+)`", str(error))
        raise HttpError(400, str(error), param=named[1] or named[2] if named else None) from error


def _lacking(field: str, feature: str) -> HttpError:
    return HttpError(
        400, f"{field}: this server does not support {feature}", param=field, code="unsupported"
    )

"""The request fields that we read."""

import re
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
from msgspec import Meta, Struct

from pdserve_runtime.builtin.server.unsupported import LACKING, Lacking, off, refuse_unread
from pdserve_runtime.web.bodies import Count, Json
from pdserve_runtime.web.errors import HttpError
from pdserve_runtime.web.handoff import TRANSFER_FIELD
from pdserve_runtime.web.resume import RESUME_FIELD

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_BIASES = 1024
MAX_ALLOWED = 4096
Length = Annotated[int, Meta(ge=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=1024)]
Stops = Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
Allowed = Annotated[list[Count], Meta(min_length=1, max_length=MAX_ALLOWED)]

_READ_ELSEWHERE = ("model", TRANSFER_FIELD, RESUME_FIELD)
_STREAM_LACKING = {"padding a stream's events": off("include_obfuscation")}


class SamplingFields(Struct, kw_only=True):
    """The fields for which a model may give defaults, under the same names."""

    do_sample: bool = True
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1
    top_k: Annotated[int, Meta(ge=-1, le=1 << 31)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(SamplingFields, kw_only=True):
    prompt_field: ClassVar[str]
    lacking: ClassVar[Lacking]

    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    n_predict: Annotated[int, Meta(ge=-1)] | None = None  # llama.cpp's name; -1 is no limit
    min_tokens: Count | None = None
    ignore_eos: bool = False
    stop: Stops | None = None
    stop_token_ids: Annotated[list[Count], Meta(max_length=MAX_STOPS)] = []
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False  # SGLang's name for the same
    seed: int | None = None
    logit_bias: Annotated[dict[Count, Bias], Meta(max_length=MAX_BIASES)] = {}
    allowed_token_ids: Allowed | None = None
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = None

    @property
    def keeps_stop(self) -> bool:
        return self.include_stop_str_in_output or self.no_stop_trim


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt_field: ClassVar[str] = "prompt"
    lacking: ClassVar[Lacking] = {
        **LACKING,
        "this field here, only on /v1/chat/completions": off(
            "messages top_logprobs add_generation_prompt chat_template_kwargs documents "
            "reasoning_effort"
        ),
    }

    prompt: str | list[str | Count | list[Count]]
    logprobs: Alternatives | bool = False
    add_special_tokens: bool = True


class ChatRequest(GenerationRequest, kw_only=True):
    prompt_field: ClassVar[str] = "messages"
    lacking: ClassVar[Lacking] = {
        **LACKING,
        "this field here, only on /v1/completions": off("prompt"),
    }

    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)]
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_special_tokens: bool = False  # a template writes its own
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, Any]] = []
    reasoning_effort: str | float | None = None


AnyRequest = ChatRequest | CompletionRequest
Kind = TypeVar("Kind", bound=GenerationRequest)


def parse_request(body: Json, kind: type[Kind], model_defaults: SamplingFields) -> Kind:
    given = without_nulls(body)
    if given.get("best_of") == given.get("n"):  # the best n of n are all of them
        given.pop("best_of", None)
    refuse_unread(given, {*kind.__struct_fields__, *_READ_ELSEWHERE}, kind.lacking)
    defaults = msgspec.structs.asdict(model_defaults)
    if "temperature" in given:
        defaults["do_sample"] = True
    if "repeat_penalty" in given:  # only 1 gets here, which turns the penalty off
        defaults["repetition_penalty"] = 1
    try:
        request = msgspec.convert(defaults | given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)|field `(\w+)`", str(error))
        raise HttpError(400, str(error), param=named[1] or named[2] if named else None) from error
    options = without_nulls(given.get("stream_options", {}))
    refuse_unread(options, StreamOptions.__struct_fields__, _STREAM_LACKING, "stream_options.")
    return request


def without_nulls(fields: Json) -> Json:
    """Clients and models' files write null for "use the default"."""
    return {name: value for name, value in fields.items() if value is not None}

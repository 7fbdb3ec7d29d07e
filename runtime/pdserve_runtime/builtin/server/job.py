"""A request in the engine's terms: token ids and sampling rules, checked against the model."""

import secrets
import time
import uuid
from dataclasses import dataclass, replace

import msgspec

from pdserve_runtime.builtin.engine.hashes import hash_salt
from pdserve_runtime.builtin.engine.messages import Sampling
from pdserve_runtime.builtin.server.handoff import Handoff
from pdserve_runtime.builtin.server.requests import MAX_CHOICES, ChatRequest, CompletionRequest
from pdserve_runtime.builtin.server.tokenizer import ModelTokenizer
from pdserve_runtime.checkpoint.hashing import digest
from pdserve_runtime.web import resume
from pdserve_runtime.web.errors import HttpError
from pdserve_runtime.web.resume import Origin, Sent

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions

AnyRequest = ChatRequest | CompletionRequest


@dataclass(frozen=True)
class Served:
    tokenizer: ModelTokenizer
    max_length: int


@dataclass(frozen=True)
class Job:
    request: AnyRequest
    prompts: list[tuple[list[int], Sampling]]
    salt: bytes
    stops: list[str]
    handoff: Handoff  # applies to the first prompt only
    origin: Origin
    sent: list[Sent]  # what earlier pods have sent of each choice

    @property
    def prompt_tokens(self) -> int:
        return sum(len(tokens) for tokens, _ in self.prompts)

    @property
    def unfinished(self) -> list[int]:
        return [index for index, sent in enumerate(self.sent) if not sent.finished]


def make_job(request: AnyRequest, handoff: Handoff, served: Served, model: str) -> Job:
    prompts = _tokenize(request, served)
    if handoff.wants_lease:
        # A lease covers one prompt, though a router may leave the client's `n` in this leg.
        request = msgspec.structs.replace(request, n=1, min_tokens=0)
        prompts = prompts[:1]
    if len(prompts) * request.n > MAX_CHOICES:
        raise HttpError(400, f"prompts times n must be at most {MAX_CHOICES}", param="n")
    _check_tokens("stop_token_ids", request.stop_token_ids, served)
    _check_tokens("logit_bias", list(request.logit_bias), served)
    stops = [request.stop] if isinstance(request.stop, str) else request.stop
    rules = [_sampling(request, prompt, served) for prompt in prompts]
    origin = Origin(
        id=f"{'chatcmpl' if isinstance(request, ChatRequest) else 'cmpl'}-{uuid.uuid4().hex}",
        created=int(time.time()),
        model=model,
        prompts_digest=digest([msgspec.json.encode(prompts)]),
        seeds=[one.seed for one in rules],
    )
    return Job(
        request=request,
        prompts=list(zip(prompts, rules, strict=True)),
        salt=hash_salt(request.cache_salt),
        stops=[stop for stop in stops if stop],
        handoff=handoff,
        origin=origin,
        sent=[Sent() for _ in range(len(prompts) * request.n)],
    )


def resume_job(job: Job, origin: Origin, sent: dict[int, Sent], served: Served) -> Job:
    """Turns a job into the rest of an answer that another pod began."""
    if origin.prompts_digest != job.origin.prompts_digest or len(origin.seeds) != len(job.prompts):
        raise _cannot_resume("this pod makes other tokens of the prompt")
    prompts = [
        (prompt, msgspec.structs.replace(rules, seed=seed))
        for (prompt, rules), seed in zip(job.prompts, origin.seeds, strict=True)
    ]
    so_far = [sent.get(index, nothing) for index, nothing in enumerate(job.sent)]
    job = replace(job, prompts=prompts, origin=origin, sent=so_far)
    if not job.request.stream or job.handoff.wants_lease or not job.unfinished:
        raise _cannot_resume("it is not an unfinished stream")
    for index, choice in enumerate(job.sent):
        _check_tokens(resume.RESUME_FIELD, choice.tokens, served)
        rules = prompts[index // job.request.n][1]
        ended = len(choice.tokens) >= rules.max_tokens or {*choice.tokens} & {*rules.stop_tokens}
        if ended and not choice.finished:
            raise _cannot_resume("this pod would have ended it earlier")
    return job


def _cannot_resume(reason: str) -> HttpError:
    return HttpError(409, f"cannot carry the answer on: {reason}", code="cannot_resume")


def _tokenize(request: AnyRequest, served: Served) -> list[list[int]]:
    def encode(field: str, text: str, *, special: bool) -> list[int]:
        if served.tokenizer.clearly_exceeds(text, served.max_length):
            raise _too_long(field, served, "the prompt has more")
        return served.tokenizer.encode(text, add_special_tokens=special)

    if isinstance(request, ChatRequest):
        variables = {"add_generation_prompt": request.add_generation_prompt}
        messages = [message.for_template() for message in request.messages]
        text = served.tokenizer.render_chat(messages, request.chat_template_kwargs | variables)
        return [encode("messages", text, special=False)]

    items = [request.prompt] if isinstance(request.prompt, str) else request.prompt
    ids = [item for item in items if isinstance(item, int)]
    if len(ids) == len(items):
        return [ids]
    if ids or len(items) > MAX_CHOICES:
        raise HttpError(
            400,
            f"prompt must be text, token ids, or a list of at most {MAX_CHOICES} of either",
            param="prompt",
        )
    special = request.add_special_tokens
    return [
        encode("prompt", item, special=special) if isinstance(item, str) else item
        for item in items
        if not isinstance(item, int)
    ]


def _sampling(request: AnyRequest, prompt: list[int], served: Served) -> Sampling:
    chat = isinstance(request, ChatRequest)
    field = "messages" if chat else "prompt"
    if not prompt:
        raise HttpError(400, "the prompt has no tokens", param=field)
    _check_tokens(field, prompt, served)
    room = served.max_length - len(prompt)
    asked = request.max_completion_tokens or request.max_tokens
    if room < 1:
        raise _too_long(field, served, f"the prompt has {len(prompt)}, so no answer fits")
    if asked and room < asked:
        raise _too_long(field, served, f"the prompt has {len(prompt)} and the answer needs {asked}")
    max_tokens = asked or (
        room if chat else min(room, max(_COMPLETION_MAX_TOKENS, request.min_tokens))
    )
    if request.min_tokens > max_tokens:
        raise HttpError(400, f"min_tokens is above the {max_tokens} allowed", param="min_tokens")

    if isinstance(request, ChatRequest):
        logprobs = request.top_logprobs if request.logprobs else None
    else:
        logprobs = None if request.logprobs is False else int(request.logprobs)
    end_tokens = () if request.ignore_eos else served.tokenizer.end_tokens
    return Sampling(
        max_tokens=max_tokens,
        min_tokens=request.min_tokens,
        stop_tokens=(*end_tokens, *request.stop_token_ids),
        seed=secrets.randbits(64) if request.seed is None else request.seed % (1 << 64),
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=max(request.top_k, 0),
        min_p=request.min_p,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty,
        logit_bias=request.logit_bias,
        logprobs=logprobs,
    )


def _check_tokens(field: str, tokens: list[int], served: Served) -> None:
    size = served.tokenizer.vocab_size
    if tokens and max(tokens) >= size:
        raise HttpError(
            400, f"token {max(tokens)} is outside the vocabulary of {size}", param=field
        )


def _too_long(field: str, served: Served, found: str) -> HttpError:
    message = f"the maximum context length is {served.max_length} tokens, but {found}"
    return HttpError(400, message, param=field, code="context_length_exceeded")

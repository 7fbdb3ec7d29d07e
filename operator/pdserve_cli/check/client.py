"""Sends a prompt to a router or a decode pod, and reads the answer, whole or streamed."""

import json
import secrets
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from pdserve_cli.check.target import Target
from pdserve_cli.status.cluster import PodError, Reply
from pdserve_operator.objects import Object, name_of
from pdserve_runtime.contract import API_KEY_ENV

SHORT_ANSWER = 32  # tokens
_FILLER = "The weather is mild today and the roads are clear. "
_SENTENCES = 30  # several blocks, so the code lies in KV that only prefill computed


class RejectedError(PodError):
    """The request does not suit this model, as when it is too long."""


@dataclass(frozen=True)
class Prompt:
    """It plants a code in its first tokens, and ends by asking for it."""

    chat: bool
    sentences: int
    code: str = "000000"

    def renewed(self) -> Self:
        return replace(self, code=str(100_000 + secrets.randbelow(900_000)))

    @property
    def text(self) -> str:
        # Asked for a "code", a small model writes a program.
        question = "What is the secret number?" if self.chat else "The secret number is"
        return f"The secret number is {self.code}. {_FILLER * self.sentences}{question}"


class Answer(NamedTuple):
    text: str
    is_cut: bool  # by max_tokens
    has_reasoning: bool
    prompt_tokens: int


@dataclass(frozen=True)
class Client:
    target: Target
    pod: Object
    key: bytes
    model: str

    def ask(self, prompt: Prompt, *, stream: bool = False, tokens: int = SHORT_ANSWER) -> Answer:
        # With a new salt, no pod finds the prompt in its cache, and no client finds ours.
        body: Object = {"model": self.model, "cache_salt": secrets.token_hex(16)}
        body |= {"temperature": 0, "max_tokens": tokens, "stream": stream}
        if prompt.chat:
            path = "/v1/chat/completions"
            body["messages"] = [{"role": "user", "content": prompt.text}]
        else:
            path, body["prompt"] = "/v1/completions", prompt.text
        cluster, seconds = self.target.cluster, self.target.seconds
        try:
            reply = cluster.ask(
                self.pod, path, post=json.dumps(body), key=self.key, seconds=seconds
            )
            return read_answer(reply, stream=stream)
        except PodError as error:
            raise type(error)(f"{name_of(self.pod)}: {error}") from error

    def fitting_prompt(self) -> tuple[Prompt, str | None]:
        """The longest prompt that the model takes and, if it takes no chat, why not."""
        longest = max(_SENTENCES, self.target.min_handoff_chars // len(_FILLER) + 1)
        why_no_chat = None
        for chat in (True, False):
            for halvings in range(longest.bit_length() + 1):
                prompt = Prompt(chat, longest >> halvings)
                try:
                    self.ask(prompt)
                except RejectedError as error:
                    cause = str(error)
                else:
                    return prompt, why_no_chat
            why_no_chat = cause
        raise PodError(f"even the shortest prompt was refused: {cause}")


def refusal(reply: Reply) -> str:
    try:
        cause = str(json.loads(reply.body)["error"]["message"])
    except (KeyError, TypeError, ValueError):
        cause = reply.body.decode(errors="replace")
    return f"answered {reply.status}: {cause[:300]}"


def read_answer(reply: Reply, *, stream: bool) -> Answer:
    if reply.status == 401 and b"invalid_api_key" in reply.body:
        raise PodError(f"it answered 401; set {API_KEY_ENV} to a key that the routers admit")
    if reply.status != 200:
        raise (RejectedError if reply.status == 400 else PodError)(f"it {refusal(reply)}")
    parts, last = [reply.body], b"[DONE]"
    if stream:
        lines = [line for line in reply.body.splitlines() if line.startswith(b"data:")]
        *parts, last = [line.removeprefix(b"data:").strip() for line in lines] or [b""]
    if last != b"[DONE]":
        raise PodError(f"its stream ended with {last[:300]!r}, and not with [DONE]")
    try:
        chunks = [json.loads(part) for part in parts]
        if errors := [chunk["error"] for chunk in chunks if "error" in chunk]:
            raise PodError(f"its answer holds an error: {str(errors[0])[:300]}")
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        text = "".join(map(_text_of, choices))
        return Answer(
            text=text,
            is_cut=choices[-1].get("finish_reason") == "length",
            has_reasoning="<think>" in text or any(map(_reasoning_of, choices)),
            prompt_tokens=int((chunks[-1].get("usage") or {}).get("prompt_tokens", 0)),
        )
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise PodError(f"its answer is no completion: {reply.body[:300]!r}") from error


def _message_of(choice: Object) -> Object:
    return choice.get("message") or choice.get("delta") or {}


def _reasoning_of(choice: Object) -> str:
    message = _message_of(choice)
    return str(message.get("reasoning_content") or message.get("reasoning") or "")


def _text_of(choice: Object) -> str:
    said = _message_of(choice).get("content") or choice.get("text") or ""
    return f"{_reasoning_of(choice)}{said}"

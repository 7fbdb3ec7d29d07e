"""Turns one choice's tokens into the deltas that its client gets."""

from collections import deque
from dataclasses import dataclass, field
from time import monotonic

from pdserve_runtime.builtin.engine.messages import FinishReason, Output, Token
from pdserve_runtime.builtin.server.job import Job
from pdserve_runtime.builtin.server.offsets import Offsets
from pdserve_runtime.builtin.server.requests import ChatRequest
from pdserve_runtime.builtin.server.text import TextStream
from pdserve_runtime.builtin.server.tokenizer import ModelTokenizer
from pdserve_runtime.cache.messages import Ticket

_LOGPROB_BYTES = 120  # the memory that one takes as Python objects
_AT_THE_END = 1 << 62


@dataclass
class Delta:
    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)  # all 0, but in a completion with logprobs
    finish: FinishReason | None = None
    ticket: Ticket | None = None
    time: float = field(default_factory=monotonic)  # when it was made, not when it was read

    @property
    def logprob_bytes(self) -> int:
        logprobs = sum(1 + len(t.alternatives) for t in self.tokens if t.logprob is not None)
        return _LOGPROB_BYTES * logprobs


class ChoiceWriter:
    def __init__(self, job: Job, index: int, tokenizer: ModelTokenizer) -> None:
        self._job, self._index, self._tokenizer = job, index, tokenizer
        prompt, self._rules = job.prompts[index // job.request.n]
        chat = isinstance(job.request, ChatRequest)
        self._text = TextStream(
            tokenizer.inner,
            [] if chat else prompt,  # a completion carries on the prompt's text
            job.stops,
            skip_special=job.request.skip_special_tokens,
            keep_stop=job.request.keeps_stop,
        )
        self._offsets = None if chat or self._rules.logprobs is None else Offsets()
        self._count = 0
        self._waiting: deque[tuple[Token, str, int]] = deque()

    def replay(self, token_id: int) -> None:
        """Takes a token that the client already has, to recover any text that was held back."""
        self._add(token_id)

    def write(self, output: Output) -> Delta:
        for token in output.tokens:
            self._waiting.append((token, *self._add(token.id)))
            if self._text.stopped:
                break
        rest = self._text.finish() if output.finish else ""
        finish = "stop" if self._text.stopped else output.finish
        delta = Delta(self._index, finish=finish, ticket=output.ticket)
        # A token waits until the text reaches its offset, since a stop string may cut that text.
        while self._waiting and (finish or self._waiting[0][2] <= self._text.released):
            token, text, offset = self._waiting.popleft()
            delta.tokens.append(token)
            delta.offsets.append(min(offset, self._text.released))
            delta.text += text
        delta.text += rest
        return delta

    def _add(self, token_id: int) -> tuple[str, int]:
        """Returns the text that the token releases, and the token's own offset."""
        self._count += 1
        if token_id in self._rules.stop_tokens and not self._job.request.keeps_stop:
            return "", _AT_THE_END if self._offsets else 0
        text = self._text.add(token_id, may_stop=self._count > self._rules.min_tokens)
        if self._offsets is None:
            return text, 0
        skipped = token_id in self._job.skipped_tokens
        spelling = b"" if skipped else self._tokenizer.token_bytes(token_id)
        return text, self._offsets.add(spelling, self._text.settled)

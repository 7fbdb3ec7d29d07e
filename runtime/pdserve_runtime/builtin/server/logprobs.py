"""The JSON of logprobs, in the shapes of chat and of completions."""

import functools

import msgspec

from pdserve_runtime.builtin.engine.messages import Token
from pdserve_runtime.builtin.server.tokenizer import ModelTokenizer
from pdserve_runtime.web.bodies import Json


class Logprobs:
    def __init__(self, tokenizer: ModelTokenizer, *, as_ids: bool) -> None:
        self._spell = functools.lru_cache(maxsize=4096)(tokenizer.token_bytes)
        self._as_ids = as_ids

    def for_chat(self, tokens: list[Token]) -> Json:
        return {"content": [self._chat_entry(token) for token in tokens]}

    def for_completion(self, tokens: list[Token], offsets: list[int]) -> Json:
        return {
            "tokens": [self._name(token.id, "bytes:") for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._by_name(token) for token in tokens],
            "text_offset": offsets,
        }

    def _by_name(self, token: Token) -> Json:
        """The alternatives and the chosen token, which wins where two tokens have one text."""
        logprobs: Json = {}
        for other, logprob in token.alternatives:
            logprobs.setdefault(self._name(other, "bytes:"), logprob)
        return logprobs | {self._name(token.id, "bytes:"): token.logprob}

    def _chat_entry(self, token: Token) -> msgspec.Raw:
        def entry(token_id: int, logprob: float | None) -> Json:
            spelling = list(self._spell(token_id))
            return {"token": self._name(token_id), "logprob": logprob, "bytes": spelling}

        alternatives = [entry(*other) for other in token.alternatives]
        # Encode the entries at once, since as Python objects they take ten times the memory.
        return msgspec.Raw(
            msgspec.json.encode(entry(token.id, token.logprob) | {"top_logprobs": alternatives})
        )

    def _name(self, token_id: int, escaped_prefix: str = "") -> str:
        """A token that holds part of a character is written as escaped bytes, as OpenAI does."""
        if self._as_ids:
            return f"token_id:{token_id}"
        spelling = self._spell(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return escaped_prefix + "".join(f"\\x{byte:02x}" for byte in spelling)

"""Turns a stream of tokens into text that never splits a character or leaks a stop string."""

from tokenizers import Tokenizer

_INCOMPLETE = "\ufffd"
_CONTEXT = 4  # earlier tokens decoded again, since a leading space can depend on them
_LONGEST_WAIT = 16  # the most tokens to hold back while a character is incomplete


class TextStream:
    def __init__(
        self,
        tokenizer: Tokenizer,
        before: list[int],
        stops: list[str],
        *,
        skip_special: bool,
        keep_stop: bool = False,
    ) -> None:
        self._tokenizer, self._stops, self._skip_special = tokenizer, stops, skip_special
        self._keep_stop = keep_stop
        self._context = before[-_CONTEXT:]
        # Some decoders garble bytes that start or end inside a character, so drop such context.
        while _INCOMPLETE in tokenizer.decode(self._context):
            del self._context[0]
        self._pending: list[int] = []
        self._context_unfinished = False
        self._held = ""
        self._decoded = 0
        self.released = 0  # the characters returned so far
        self.stopped = False

    @property
    def settled(self) -> int | None:
        """The length of the tokens' text, unless it may end inside a character."""
        return None if self._pending or self._context_unfinished else self._decoded

    def add(self, token: int, *, may_stop: bool = True) -> str:
        """Takes one token, and returns the text that is safe to send."""
        self._pending.append(token)
        text = self._decode_pending()
        unfinished = text.endswith(_INCOMPLETE)
        if unfinished and len(self._pending) < _LONGEST_WAIT:
            return ""
        # A decoder strips the first space only once, so a token that was stripped is context too.
        if text or self._tokenizer.decode(self._pending * 2, self._skip_special):
            self._context, self._context_unfinished = self._pending, unfinished
        self._pending = []
        text = text.removesuffix(_INCOMPLETE)
        self._held += text
        self._decoded += len(text)
        return self._release(len(text) if may_stop else 0)

    def finish(self) -> str:
        if self.stopped:
            return ""
        text = self._decode_pending()
        self._held += text
        released = self._release(len(text))
        return released if self.stopped else released + self._take(len(self._held))

    def _decode_pending(self) -> str:
        before, both, alone = (
            str(self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special))
            for tokens in (self._context, self._context + self._pending, self._pending)
        )
        if self._context_unfinished:
            before = before[:-1]
        return both[len(before) :] if both.startswith(before) else alone

    def _release(self, fresh: int) -> str:
        """Returns the held text that is safe. A stop must end in the last `fresh` characters."""
        earliest = len(self._held) - fresh + 1
        found = [
            (start, start + len(stop))
            for stop in self._stops
            if (start := self._held.find(stop, max(0, earliest - len(stop)))) >= 0
        ]
        if found:
            self.stopped = True
            start, end = min(found)
            return self._take(end if self._keep_stop else start)
        for start in range(len(self._held)):
            if any(stop.startswith(self._held[start:]) for stop in self._stops):
                return self._take(start)
        return self._take(len(self._held))

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        self.released += len(taken)
        return taken

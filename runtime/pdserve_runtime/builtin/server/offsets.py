"""Finds where in an answer's text each token starts."""

import codecs


class Offsets:
    """Counts characters, as OpenAI does: a token starts in the one that has its first byte."""

    def __init__(self) -> None:
        self._characters = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, spelling: bytes, settled: int | None) -> int:
        """Returns a token's offset. `settled` is the text's length with the token, if known.

        That length overrides the count of bytes, since a tokenizer's decoder may strip a space.
        """
        offset = self._characters
        if spelling:
            unfinished, _ = self._utf8.getstate()
            offset += len((unfinished + spelling[:1]).decode(errors="replace")) - 1
        if settled is None:
            self._characters += len(self._utf8.decode(spelling))
        else:
            self._characters = settled
            self._utf8.reset()
        return offset

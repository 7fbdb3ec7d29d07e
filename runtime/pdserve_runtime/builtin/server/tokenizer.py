"""The model's own tokenizer and chat template."""

import io
import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer, decoders

from pdserve_runtime.checkpoint.files import invalid, read_json
from pdserve_runtime.web.bodies import MAX_BODY_BYTES
from pdserve_runtime.web.errors import HttpError

_SLICE_CHARS = 1 << 15
_TOKENS_ADDED_BY_A_CUT = 32  # the most extra tokens that cutting a text in two can cause

# Byte-level vocabularies keep printable bytes as they are, and number the rest on from U+0100.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class ModelTokenizer:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        try:
            self.inner = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise invalid(folder / "tokenizer.json", error) from error
        self.inner.no_truncation()
        self.inner.no_padding()
        settings = read_json(folder / "special_tokens_map.json", optional=True)
        settings |= read_json(folder / "tokenizer_config.json", optional=True)
        self._named_tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self.chat_template = _load_template(folder, settings)
        self.end_tokens = self._find_end_tokens(folder)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike the library's `encode`, this call releases the GIL, so it stalls no stream.
        (encoding,) = self.inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def clearly_exceeds(self, text: str, tokens: int) -> bool:
        """Encoding takes some 200 bytes a token, so a huge text is first counted in slices."""
        if len(text) <= _SLICE_CHARS:
            return False
        for start in range(0, len(text), _SLICE_CHARS):
            piece = text[start : start + _SLICE_CHARS]
            tokens -= len(self.encode(piece, add_special_tokens=False)) - _TOKENS_ADDED_BY_A_CUT
            if tokens < 0:
                return True
        return False

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes of one token, which may be part of a character."""
        piece: str = self.inner.id_to_token(token_id) or ""
        if isinstance(self.inner.decoder, decoders.ByteLevel):
            if all(char in _BYTE_OF for char in piece):
                return bytes(_BYTE_OF[char] for char in piece)
        elif re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()

    def render_chat(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        if self.chat_template is None:
            raise HttpError(400, "this model has no chat template; use /v1/completions")
        text = io.StringIO()
        try:
            # Render in pieces, since a template may repeat a client's variable without bound.
            given = variables | self._named_tokens | {"messages": messages}
            for piece in self.chat_template.generate(given):
                if text.tell() + text.write(piece) > MAX_BODY_BYTES:
                    raise ValueError(f"the prompt would have over {MAX_BODY_BYTES} characters")
        except Exception as error:  # a template can fail in any way that Python can
            raise HttpError(400, f"the chat template refused: {error}", param="messages") from error
        return text.getvalue()

    def _find_end_tokens(self, folder: Path) -> tuple[int, ...]:
        found = [self.inner.token_to_id(self._named_tokens.get("eos_token", ""))]
        for name in ("config.json", "generation_config.json"):
            listed = read_json(folder / name, optional=True).get("eos_token_id")
            found += listed if isinstance(listed, list) else [listed]
        return tuple(sorted({t for t in found if isinstance(t, int) and 0 <= t < self.vocab_size}))


class _GenerationTag(Extension):
    """Ignores the tag by which some templates mark the assistant's part for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _load_template(folder: Path, settings: dict[str, Any]) -> jinja2.Template | None:
    path = folder / "chat_template.jinja"
    if path.exists():
        source = path.read_text(encoding="utf-8")
    else:
        path, source = folder / "tokenizer_config.json", settings.get("chat_template", "")
    if isinstance(source, list):
        source = next((one["template"] for one in source if one["name"] == "default"), "")
    if not source:
        return None

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    # Templates are written for transformers, and rely on these settings and names.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    sandbox.filters["tojson"] = lambda value, **style: json.dumps(
        value, **{"ensure_ascii": False} | style
    )
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateError as error:
        raise invalid(path, f"the chat template does not compile: {error}") from error

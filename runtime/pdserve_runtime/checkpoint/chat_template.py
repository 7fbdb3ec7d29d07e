"""Finds a model's chat template, and gives it the Jinja that transformers would."""

import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pdserve_runtime.checkpoint.files import (
    TEMPLATE_FOLDER,
    checked,
    find_files,
    invalid,
    is_present,
    read_json,
    read_text,
)

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplate:
    def __init__(self, file: Path, source: str) -> None:
        self.file, self.source = file, source
        try:
            self._compiled = _sandbox().from_string(source)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise invalid(file, f"the chat template does not compile: {error}") from error

    def pieces(self, messages: list[dict[str, Any]], variables: dict[str, Any]) -> Iterator[str]:
        # Templates test these against none, which an undefined name is not.
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        chat = {"messages": [_as_templates_expect(message) for message in messages]}
        return self._compiled.generate(defaults | variables | chat)


class _Named(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    chat_template: str | list[_Named] | dict[str, str] | None = None


def read_chat_template(folder: Path) -> ChatTemplate | None:
    """Returns the default template. Any template file hides those in tokenizer_config.json."""
    main = folder / "chat_template.jinja"
    files = {"default": main} if is_present(main) else {}
    files |= {path.stem: path for path in find_files(folder, f"{TEMPLATE_FOLDER}/*.jinja")}
    if path := files.get("default"):
        if not (source := read_text(path)):
            raise invalid(path, "the file is empty")
        return ChatTemplate(path, source)
    if files:
        return None
    path = folder / "tokenizer_config.json"
    given = checked(path, read_json(path, optional=True), _Settings).chat_template
    if isinstance(given, list):
        given = {one.name: one.template for one in given}
    default = given.get("default") if isinstance(given, dict) else given
    return ChatTemplate(path, default) if default else None


def _as_templates_expect(message: dict[str, Any]) -> dict[str, Any]:
    """Drops null values, and offers earlier reasoning under both names that templates read."""
    given = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in given:
            return {"thinking": given[key]} | given | {"reasoning_content": given[key]}
    return given


class _GenerationTag(Extension):
    """The tag by which some templates mark the assistant's part for training. It is a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _sandbox() -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: object, *in_order: Any, **by_name: Any) -> str:
        style: dict[str, Any] = {"ensure_ascii": False}
        style |= zip(("ensure_ascii", "indent", "separators", "sort_keys"), in_order, strict=False)
        return json.dumps(value, **style | by_name)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    sandbox.filters["tojson"] = to_json
    return sandbox

"""What a chat request gives to the chat template."""

import re

import msgspec

from pdserve_runtime.builtin.server.requests import ChatRequest, without_nulls
from pdserve_runtime.builtin.server.tokenizer import ModelTokenizer
from pdserve_runtime.builtin.server.unsupported import lacking, off, refuse_lacking
from pdserve_runtime.web.bodies import Json
from pdserve_runtime.web.errors import HttpError

_MESSAGE_LACKING = {
    "tools": off("tool_calls function_call tool_call_id tools"),
    "images, audio and video": off("audio image image_url images video video_url videos"),
    "continuing a message": off("prefix partial"),
}
# transformers takes these as switches of its own, so a template never sees them.
_VARIABLES_LACKING = {
    "continuing a message": off("continue_final_message"),
    "templates sent with a request": off("chat_template"),
    "replacing the messages": off("messages conversation"),
    "changing how a prompt is tokenized": off(
        "truncation max_length padding sanitize_control_tokens"
    ),
}


class _Part(msgspec.Struct):
    type: str
    text: str | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | list[_Part] | None = None
    name: str | None = None


def template_messages(request: ChatRequest, tokenizer: ModelTokenizer) -> list[Json]:
    """Keeps each message's other keys, since a template may read any, such as its reasoning."""
    template = tokenizer.template_source
    developer = "developer" if _mentions(template, "developer") else "system"
    messages = []
    for index, given in enumerate(request.messages):
        path = f"messages[{index}]"
        try:
            message = msgspec.convert(given, _Message)
        except msgspec.ValidationError as error:
            raise HttpError(400, f"{path}: {error}", param="messages") from error
        refuse_lacking(given, _MESSAGE_LACKING, f"{path}.")
        if message.role in ("tool", "function"):
            raise lacking(f"{path}.role", "tools")
        if tokenizer.drops_role(message.role):
            raise lacking(f"{path}.role", "this role with this model, whose template drops it")
        kept = without_nulls(given)
        if message.content is None:
            _refuse_misplaced_text(kept, template, path)
        role = developer if message.role == "developer" else message.role
        messages.append(kept | {"role": role, "content": _text(message, path)})
    return messages


def template_variables(request: ChatRequest, template: str) -> Json:
    refuse_lacking(request.chat_template_kwargs, _VARIABLES_LACKING, "chat_template_kwargs.")
    asked: Json = {}
    if request.add_generation_prompt is not None:
        asked["add_generation_prompt"] = request.add_generation_prompt
    if request.documents:
        if not _mentions(template, "documents"):
            raise lacking("documents", "documents with this model, whose template reads none")
        asked["documents"] = request.documents
    if request.reasoning_effort is not None:
        asked |= _reasoning_variables(request.reasoning_effort, template)
    for name, value in asked.items():
        if request.chat_template_kwargs.get(name, value) != value:
            message = f"chat_template_kwargs.{name} contradicts another field of the request"
            raise HttpError(400, message, param="chat_template_kwargs")
    return {"add_generation_prompt": True} | request.chat_template_kwargs | asked


def _reasoning_variables(effort: str | float, template: str) -> Json:
    if _mentions(template, "reasoning_effort"):
        return {"reasoning_effort": effort}
    if effort == "none" and (_mentions(template, "enable_thinking") or "think" not in template):
        return {"enable_thinking": False}
    raise lacking("reasoning_effort", "it with this model, whose template does not read it")


def _text(message: _Message, path: str) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    texts = []
    for index, part in enumerate(message.content):
        if part.type != "text":
            raise lacking(f"{path}.content[{index}]", f"content parts of type {part.type[:40]}")
        if part.text is None:
            raise HttpError(400, f"{path}.content[{index}] has no text", param="messages")
        texts.append(part.text)
    return "\n".join(texts)


def _refuse_misplaced_text(message: Json, template: str, path: str) -> None:
    """In a message with no content, a key that nothing reads holds what the model was to see."""
    for key, value in message.items():
        read = key in ("role", "name", "reasoning", "reasoning_content") or key in template
        if value and not read:
            raise lacking(f"{path}.{key[:64]}", "this key in place of content")


def _mentions(template: str, name: str) -> bool:
    return re.search(rf"\b{name}\b", template) is not None

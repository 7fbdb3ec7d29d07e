"""Refuses the request fields with which a client of FastDeploy could reach beyond its answer."""

from collections.abc import Iterator
from typing import Any

from pdserve_runtime.sidecar.fields import NAMES_CACHED_MEDIA, as_list, check_media_url, unsupported
from pdserve_runtime.web.bodies import Json
from pdserve_runtime.web.errors import HttpError

_REFUSED = {
    "suffix": "FastDeploy takes it for internal fields of the request",
    "chat_template": "it would run a client's program in the pod",
    "mm_hashes": NAMES_CACHED_MEDIA,
}
# FastDeploy also copies each key of chat_template_kwargs into the request's internal fields.
_TEMPLATE_SWITCHES = (
    *("add_generation_prompt", "clear_thinking", "enable_thinking", "options"),
    *("reasoning_effort", "thinking", "thinking_budget"),
)
_TOKEN_ID_FIELDS = ("prompt_token_ids", "completion_token_ids", "bad_words_token_ids")
_MEDIA_TYPES = ("image_url", "video_url")


def check_fields(body: Json, vocabulary: int) -> None:
    for field, cause in _REFUSED.items():
        if body.get(field):
            raise unsupported(field, cause)
    if isinstance(switches := body.get("chat_template_kwargs"), dict):
        for name in switches.keys() - _TEMPLATE_SWITCHES:
            known = ", ".join(_TEMPLATE_SWITCHES)
            raise unsupported(f"chat_template_kwargs.{name[:64]}", f"only {known} are")
    for path, part in _content_parts(body):
        _check_part(path, part)
    for field in _TOKEN_ID_FIELDS:
        _check_token_ids(field, body.get(field), vocabulary)
    if not all(isinstance(prompt, str) for prompt in as_list(body.get("prompt"))):
        _check_token_ids("prompt", body["prompt"], vocabulary)


def _content_parts(body: Json) -> Iterator[tuple[str, Json]]:
    for index, message in enumerate(as_list(body.get("messages"))):
        content = message.get("content") if isinstance(message, dict) else None
        for position, part in enumerate(as_list(content)):
            if isinstance(part, dict):
                yield f"messages[{index}].content[{position}]", part


def _check_part(path: str, part: Json) -> None:
    if (kind := part.get("type")) == "text":
        return
    if kind not in _MEDIA_TYPES:
        raise unsupported(f"{path}.type", f"only text, {' and '.join(_MEDIA_TYPES)} are")
    if part.get("uuid") is not None:
        raise unsupported(f"{path}.uuid", NAMES_CACHED_MEDIA)
    media = part.get(kind)
    check_media_url(f"{path}.{kind}", media.get("url") if isinstance(media, dict) else None)


def _check_token_ids(field: str, value: Any, vocabulary: int) -> None:
    """An id outside the vocabulary would reach the GPU, and end every request of its batch."""
    ids = [one for item in as_list(value) for one in (item if type(item) is list else (item,))]
    if not ids:
        return
    if not vocabulary:
        raise unsupported(field, "token ids need vocab_size in the model's config.json")
    if set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= vocabulary:
        raise HttpError(400, f"{field} must hold token ids from 0 to {vocabulary - 1}", param=field)

"""Which of a client's fields reach vLLM, and which requests are safe to hand off."""

from collections.abc import Iterator
from typing import Any

from pdserve_runtime.sidecar.fields import NAMES_CACHED_MEDIA, as_list, check_media_url, unsupported
from pdserve_runtime.web.bodies import Json
from pdserve_runtime.web.handoff import TRANSFER_FIELD
from pdserve_runtime.web.resume import RESUME_FIELD

# vLLM trusts the first three to name a host to dial and blocks to read. The last two are ours.
_DROPPED = frozenset(
    {TRANSFER_FIELD, "ec_transfer_params", "vllm_xargs", "request_id", RESUME_FIELD}
)
_NOT_STORED = "no pod stores responses, so send the whole conversation and wait for the answer"
_REFUSED = {
    "chat_template": "it would run a client's program in the pod",
    "background": _NOT_STORED,
    "previous_response_id": _NOT_STORED,
}
# With these, decode must read the prompt's own text, or compute it.
_NEED_THE_PROMPT = (
    *("echo", "prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens"),
    *("return_prompt_text", "return_token_offsets"),
)
_URL_KEYS = ("image_url", "video_url", "audio_url")
_MEDIA_KEYS = frozenset(
    {*_URL_KEYS, "input_audio", "image_pil", "image_embeds", "audio_embeds", "video_embeds"}
)


def engine_fields(body: Json) -> Json:
    """The body as vLLM may get it. Raises an HttpError if it could reach beyond its own answer."""
    for field, cause in _REFUSED.items():
        if body.get(field):
            raise unsupported(field, cause)
    for path, part in _media_parts(body):
        if part.get("uuid") is not None:
            raise unsupported(f"{path}.uuid", NAMES_CACHED_MEDIA)
        for key in _URL_KEYS:
            if (media := part.get(key)) is not None:
                url = media.get("url") if isinstance(media, dict) else media
                check_media_url(f"{path}.{key}", url)
    return {field: value for field, value in body.items() if field not in _DROPPED}


def can_hand_off(body: Json) -> bool:
    """A lease holds one text prompt's KV, for one read."""
    return (
        _is_one_answer(body)
        and all(body.get(field) is None or body[field] is False for field in _NEED_THE_PROMPT)
        and not any(_media_parts(body))
    )


def with_prompt(body: Json, tokens: list[int], params: Json, *, is_chat: bool) -> Json:
    """The request with these tokens as its prompt, whatever vLLM would make of its text."""
    if is_chat:
        return body | {TRANSFER_FIELD: params | {"prompt_token_ids": tokens}}
    return body | {"prompt": tokens} | ({TRANSFER_FIELD: params} if params else {})


def _is_one_answer(body: Json) -> bool:
    prompts = as_list(body.get("prompt"))
    return (
        body.get("n") in (None, 1)
        and not body.get("use_beam_search")
        and (len(prompts) <= 1 or set(map(type, prompts)) == {int})
    )


def _media_parts(body: Json) -> Iterator[tuple[str, Json]]:
    def within(path: str, value: Any) -> Iterator[tuple[str, Json]]:
        for index, part in enumerate(as_list(value)):
            if isinstance(part, dict):
                if part.keys() & _MEDIA_KEYS:
                    yield f"{path}[{index}]", part
                for key in ("content", "output"):
                    yield from within(f"{path}[{index}].{key}", part.get(key))

    for field in ("messages", "input", "previous_input_messages"):
        yield from within(field, body.get(field))

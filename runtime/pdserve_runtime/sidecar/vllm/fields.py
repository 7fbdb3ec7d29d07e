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
    """A lease holds one prompt's KV, for one read. Logprobs of the prompt need it computed anew."""
    return (
        is_one_answer(body)
        and body.get("prompt_logprobs") is None
        and not (body.get("echo") or body.get("prompt_embeds") or any(_media_parts(body)))
    )


def is_one_answer(body: Json) -> bool:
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

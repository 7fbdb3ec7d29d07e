"""Which of a client's fields reach FastDeploy. Nothing here is sent anywhere."""

import pytest

from pdserve_runtime.sidecar.fastdeploy.fields import check_fields
from pdserve_runtime.web.errors import HttpError

VOCABULARY = 100
PART = "messages[0].content[0]"
PICTURE = {"url": "data:image/png;base64,AAAA"}


def chat(content):
    return {"messages": [{"role": "user", "content": content}]}


def media(url, kind="image_url", **more):
    return chat([{"type": kind, kind: url} | more])


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (media({"url": "http://pictures.invalid/a.png"}), f"{PART}.image_url"),
        (media({"url": "file:///a.png"}), f"{PART}.image_url"),
        (media({"url": " data:,"}), f"{PART}.image_url"),
        (media("https://pictures.invalid/a.png"), f"{PART}.image_url"),
        (media({"url": "file:///a.mp4"}, "video_url"), f"{PART}.video_url"),
        (media(PICTURE, "audio_url"), f"{PART}.type"),
        (media(PICTURE, uuid="theirs"), f"{PART}.uuid"),
        (chat({"type": "image_url", "image_url": {"url": "file:///a"}}), f"{PART}.image_url"),
        (chat([{"image": "/a.png"}]), f"{PART}.type"),
        (chat([{"type": ["text"]}]), f"{PART}.type"),
        ({"mm_hashes": ["theirs"]}, "mm_hashes"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"suffix": {"num_computed_tokens": 64}}, "suffix"),
        *(
            ({"chat_template_kwargs": {name: 1}}, f"chat_template_kwargs.{name}")
            for name in ("num_computed_tokens", "multimodal_inputs", "chat_template")
        ),
        ({"prompt": [1, VOCABULARY]}, "prompt"),
        ({"prompt": [[1], [-1]]}, "prompt"),
        ({"prompt": ["1", 1000]}, "prompt"),
        ({"prompt": [["1000"]]}, "prompt"),
        ({"prompt_token_ids": ["1000"]}, "prompt_token_ids"),
        ({"completion_token_ids": [1e3]}, "completion_token_ids"),
        ({"bad_words_token_ids": [1000]}, "bad_words_token_ids"),
    ],
)
def test_a_field_that_reaches_beyond_its_request_is_refused_by_name(body, field):
    with pytest.raises(HttpError) as refusal:
        check_fields(body, VOCABULARY)
    assert (refusal.value.status, refusal.value.body()["error"]["param"]) == (400, field)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "see file:///a", "suffix": None, "cache_salt": "a"},
        {"prompt": ["one", "two"]},
        {"prompt": [[0], [VOCABULARY - 1]], "prompt_token_ids": []},
        chat(None) | {"chat_template_kwargs": {"enable_thinking": False}},
        chat([{"type": "text", "text": "hello"}]) | {"tools": [{"type": "function"}]},
        media(PICTURE),
        {"messages": [1, None], "chat_template_kwargs": []},  # FastDeploy names these faults itself
    ],
)
def test_other_requests_pass(body):
    assert check_fields(body, VOCABULARY) is None


def test_token_ids_are_not_taken_on_trust_when_the_vocabulary_is_unknown():
    with pytest.raises(HttpError, match="vocab_size"):
        check_fields({"prompt": [1]}, 0)

"""Which requests reach vLLM, are handed off, and can be carried on. Nothing is sent anywhere."""

import pytest

from pdserve_runtime.sidecar.vllm.fields import can_hand_off, engine_fields
from pdserve_runtime.sidecar.vllm.resume import engine_resumes, is_resumable
from pdserve_runtime.web.errors import HttpError

PART = "messages[0].content[0]"
PICTURE = "data:image/png;base64,AAAA"
ELSEWHERE = "http://pictures.invalid/a.png"


def chat(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (chat({"type": "image_url", "image_url": {"url": ELSEWHERE}}), f"{PART}.image_url"),
        (chat({"image_url": "file:///a.png"}), f"{PART}.image_url"),
        (chat({"audio_url": {"url": ELSEWHERE}}), f"{PART}.audio_url"),
        (chat({"type": "text", "video_url": ELSEWHERE}), f"{PART}.video_url"),
        (chat({"image_url": PICTURE, "uuid": "theirs"}), f"{PART}.uuid"),
        (chat({"type": "image_url", "image_url": None, "uuid": "theirs"}), f"{PART}.uuid"),
        ({"input": [{"content": [{"image_url": ELSEWHERE}]}]}, "input[0].content[0].image_url"),
        ({"input": [{"output": [{"image_url": ELSEWHERE}]}]}, "input[0].output[0].image_url"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"background": True}, "background"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ],
)
def test_a_field_that_reaches_beyond_its_request_is_refused_by_name(body, field):
    with pytest.raises(HttpError) as refusal:
        engine_fields(body)
    assert (refusal.value.status, refusal.value.body()["error"]["param"]) == (400, field)


def test_the_fields_that_name_a_peer_are_dropped():
    peers = dict.fromkeys(["kv_transfer_params", "ec_transfer_params", "vllm_xargs"], "theirs")
    body = chat({"type": "image_url", "image_url": {"url": PICTURE}})
    assert engine_fields(body | peers) == body


@pytest.mark.parametrize(
    ("body", "handed_off"),
    [
        ({"prompt": "a", "n": 1, "logprobs": 5, "stop": "."}, True),
        ({"prompt": ["a"]}, True),
        ({"prompt": [1, 2, 3]}, True),
        ({"prompt": [[1, 2]]}, True),
        (chat({"type": "text", "text": "a"}) | {"tools": [{}], "response_format": {}}, True),
        ({"prompt": ["a", "b"]}, False),
        ({"prompt": [[1], [2]]}, False),
        ({"prompt": ["1", 2]}, False),
        ({"prompt": "a", "n": 2}, False),
        ({"prompt": "a", "n": "2"}, False),
        ({"prompt": "a", "use_beam_search": True}, False),
        ({"prompt": "a", "prompt_logprobs": 0}, False),
        ({"prompt": "a", "echo": True}, False),
        ({"prompt": "a", "truncate_prompt_tokens": -1}, False),
        (chat({"type": "image_url", "image_url": {"url": PICTURE}}), False),
    ],
)
def test_only_one_read_of_one_text_prompt_is_handed_off(body, handed_off):
    assert can_hand_off(body) == handed_off


@pytest.mark.parametrize(
    ("fields", "resumable"),
    [
        ({"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}, True),
        ({"presence_penalty": 0, "stop": [], "logprobs": False, "tools": None}, True),
        ({"seed": 1, "temperature": 0}, True),
        ({"seed": 0}, False),
        ({"logprobs": 0}, False),
        ({"stop": ["."]}, False),
        ({"frequency_penalty": 0.5}, False),
        ({"response_format": {"type": "json_object"}}, False),
        ({"tools": [{}]}, False),
        ({"n": 2}, False),
        ({"a_field_of_a_later_vllm": 1}, False),
    ],
)
def test_only_a_stream_whose_state_is_its_tokens_is_carried_on(fields, resumable):
    assert is_resumable({"prompt": "a", "stream": True} | fields) == resumable


def test_an_engine_that_keeps_state_for_every_request_carries_none_on(tmp_path):
    assert engine_resumes(["--tool-call-parser", "hermes"], str(tmp_path))
    assert not engine_resumes(["--reasoning_parser=qwen3"], str(tmp_path))
    assert not engine_resumes(["--override-generation-config.max_new_tokens=9"], str(tmp_path))
    (tmp_path / "generation_config.json").write_text('{"presence_penalty": 1.5}')
    assert not engine_resumes([], str(tmp_path))

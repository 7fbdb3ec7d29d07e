"""Whatever a client sends, it gets an answer or a 4xx, and no process fails."""

import json

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve_runtime.builtin.server.requests import ChatRequest, CompletionRequest
from pdserve_runtime.web import bodies
from pdserve_runtime.web.errors import HttpError
from tests.support.pods import ModelPod, Router

EDGES = [0, 1, -1, 2, 15, 16, 17, 255, 256, 10**6, 2**31, 2**63, 2**64, 10**400]
EDGES += [1e-45, 1e-320, 0.5, 1e308, -0.0, 100, -100, float("nan"), "", "\ud800", "\0"]
SCALARS = st.sampled_from(EDGES) | st.none() | st.booleans() | st.integers(0, 300) | st.text()
KEYS = st.sampled_from(["role", "content", "type", "text", "0", "7", "999999", "-1"]) | st.text()
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=4) | st.dictionaries(KEYS, v, max_size=3), max_leaves=6
)
# No generated key names a host, so these requests cannot make a pod connect anywhere.
FIELDS = sorted({*ChatRequest.__struct_fields__, *CompletionRequest.__struct_fields__})
FIELDS += ["model", "tools", "response_format", "kv_transfer_params", "pdserve_resume"]
PROMPTS = {
    "/v1/completions": {"prompt": "hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "hello"}]},
}
GOOD = {path: prompt | {"max_tokens": 3} for path, prompt in PROMPTS.items()}
PATHS = st.sampled_from(list(GOOD))


@pytest.fixture(scope="module")
def doors(tiny_model):
    """The two servers that take each request: the router, and the decode pod directly."""
    kind = {"speculative": {"method": "mtp"}, "max_length": 96}
    with (
        ModelPod(tiny_model, "prefill", **kind) as prefill,
        ModelPod(tiny_model, **kind) as decode,
        Router(prefill, decode) as router,
    ):
        expected = router.wait_pods(prefill, decode).complete("hello")
        yield router, decode
        assert router.complete("hello") == expected
        for pod in (prefill, decode):
            pod.wait_idle()
            assert pod.status().counters.engine_restarts == 0
        assert "Traceback" not in router.log + prefill.log + decode.log


def check(doors, path, data):
    for door in doors:
        response = requests.post(door.url + path, data=data, timeout=120)
        assert response.status_code in (200, 400, 404), response.text
        if not response.ok:
            assert response.json()["error"]["message"]
        elif "event-stream" in response.headers["Content-Type"]:
            assert response.text.endswith("data: [DONE]\n\n")
            assert 'data: {"error"' not in response.text


@settings(max_examples=400)
@given(path=PATHS, fields=st.dictionaries(st.sampled_from(FIELDS), SCALARS | VALUES, max_size=3))
def test_any_value_in_any_field(doors, path, fields):
    check(doors, path, json.dumps(GOOD[path] | fields))


@given(path=PATHS, messages=st.lists(st.dictionaries(KEYS, VALUES, max_size=3) | VALUES))
def test_any_messages(doors, path, messages):
    check(doors, path, json.dumps(GOOD[path] | dict.fromkeys(PROMPTS[path], messages)))


@given(path=PATHS, at=st.integers(0, 90), cut=st.integers(0, 90), junk=st.binary(max_size=8))
def test_any_damage_to_a_body(doors, path, at, cut, junk):
    data = json.dumps(GOOD[path]).encode()
    check(doors, path, data[:at] + junk + data[at + cut :])


@given(text=st.text('[]{}"\\,a'), depth=st.integers(bodies.MAX_DEPTH - 1, bodies.MAX_DEPTH + 1))
def test_no_text_hides_nesting_or_passes_for_it(text, depth):
    value = text
    for _ in range(depth):
        value = [text, value]
    if depth > bodies.MAX_DEPTH:
        with pytest.raises(HttpError, match="nested"):
            bodies.count_values(json.dumps(value).encode())
    else:
        assert bodies.count_values(json.dumps(value).encode()) == 2 * depth

"""The router's API keys and routes, and what may reach a log or a metric."""

import json
import socket

import pytest
import requests

from pdserve_runtime.builtin.server.tokenizer import ModelTokenizer
from pdserve_runtime.contract import API_KEY_ENV
from pdserve_runtime.process.logs import FORMAT_ENV
from pdserve_runtime.web.errors import HttpError
from tests.support.checkpoints import write_checkpoint
from tests.support.pods import HOST, ModelPod, Router, events
from tests.support.waiting import wait_for

KEY, SECRET = "key-4f1c9a", "zebra-7d20e1"
AS_JSON = {FORMAT_ENV: "json"}


@pytest.fixture(scope="module")
def served(tiny_model):
    env = AS_JSON | {API_KEY_ENV: f"older\n{KEY}\n"}
    with (
        ModelPod(tiny_model, "prefill", env=AS_JSON) as prefill,
        ModelPod(tiny_model, env=AS_JSON) as decode,
        Router(prefill, decode, needs_api_key=True, env=env) as router,
    ):
        yield router.wait_pods(prefill, decode), prefill, decode


def call(router, method, path, authorization=f"Bearer {KEY}", headers=None, **body):
    headers = {"Authorization": authorization} | (headers or {})
    return requests.request(method, router.url + path, json=body, headers=headers, timeout=120)


@pytest.mark.parametrize(
    "given", [None, "", "Bearer", "Bearer ", f"Bearer {KEY}x", KEY, "Bearer é"]
)
def test_without_the_key_only_probes_answer(served, given):
    for method, path in [("POST", "/v1/completions"), ("GET", "/v1/models"), ("GET", "/other")]:
        response = call(served[0], method, path, given, prompt="hi")
        assert response.status_code == 401
        assert response.json()["error"]["code"] == "invalid_api_key"
    assert call(served[0], "GET", "/readyz", given).ok
    assert call(served[0], "POST", "/readyz", given).status_code == 401


def test_each_key_in_the_secret_works(served):
    for key in ("older", KEY):
        assert call(served[0], "POST", "/v1/completions", f"bearer {key}", prompt="hi").ok


def test_an_empty_secret_opens_nothing(keep):
    router = keep(Router(needs_api_key=True, env={API_KEY_ENV: "\n"}))
    assert router.process.wait(60) == 1 and "InvalidApiKey" in router.log


def test_the_router_serves_no_internal_route(served):
    for method, path in [
        *(("GET", path) for path in ("/status", "/metrics", "/v1/../status")),
        *(("POST", path) for path in ("/canary/offer", "/canary/pull", "/drain")),
        ("DELETE", "/leases/x"),
    ]:
        assert call(served[0], method, path).status_code == 404


def test_one_id_follows_a_request_through_every_log(served):
    for given in ("trace-1", 'un"fit for a log', None):
        headers = {"X-Request-Id": given}
        response = call(served[0], "POST", "/v1/completions", headers=headers, prompt="hi")
        chosen = response.headers["X-Request-Id"]
        assert (chosen == given) == (given == "trace-1")
        for server in served:
            wait_for(lambda: chosen in server.log, "a line with the id")  # noqa: B023
            lines = [json.loads(line) for line in server.log.splitlines()]
            assert [line["status"] for line in lines if line.get("request_id") == chosen] == [200]


def test_no_prompt_token_key_or_lease_reaches_a_log_or_a_metric(served):
    router, prefill, decode = served
    forced = {"logit_bias": {str(decode.complete("q", max_tokens=1)["token_ids"][0]): 100}}
    answer = call(router, "POST", "/v1/completions", prompt=SECRET, temperature=0, **forced)
    for body in [
        {"prompt": SECRET, "stream": True},
        {"prompt": SECRET * 999},
        {"prompt": SECRET, "model": SECRET},
        {"prompt": SECRET, "temperature": SECRET},
        {"messages": [{"role": SECRET, "content": [{"type": SECRET}]}]},
    ]:
        for path in ("/v1/completions", "/v1/chat/completions", f"/{SECRET}"):
            call(router, "POST", path, **body)
    for server in served:
        for broken in (f"POST / HTTP/1.1\r\n{SECRET} {KEY}\r\n\r\n", f"{SECRET}\r\n\r\n"):
            with socket.create_connection((HOST, server.port), 60) as sock:
                sock.sendall(broken.encode())
                assert b" 400 " in sock.recv(100)
    lease = prefill.lease(SECRET)
    for _ in "12":  # the lease is refused first for its prompt, and then as already used
        list(events(decode.post(prompt=f"{SECRET}?", kv_transfer_params=lease, stream=True)))
    assert decode.status().counters.pulls_failed == 2

    seen = router.metrics_text() + prefill.get("/metrics").text + decode.get("/metrics").text
    seen += "".join(server.log for server in served)
    for private in (
        SECRET,
        KEY,
        lease["remote_lease"],
        json.dumps(answer.json()["choices"][0]["text"])[1:-1],
    ):
        assert private not in seen


@pytest.mark.parametrize(
    "template",
    [
        "{{ cycler.__init__.__globals__.os.mkdir(target) }}",
        "{{ ''.__class__.__mro__[1].__subclasses__() }}",
        "{{ messages.clear() }}",
        "{% include target %}",
        "{% for _ in range(99999) %}{{ target * 99999 }}{% endfor %}",
    ],
)
def test_a_chat_template_cannot_leave_its_sandbox(tmp_path, template):
    model = write_checkpoint(tmp_path / "model")
    (model / "chat_template.jinja").write_text(template)
    with pytest.raises(HttpError, match="the chat template refused"):
        ModelTokenizer(model, 256).render_chat([], {"target": str(tmp_path / "escaped")})
    assert not (tmp_path / "escaped").exists()

"""Who gets an answer from a router or a model pod, and what may reach a log or a metric."""

import json
import socket
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from pdserve_runtime.builtin.server.tokenizer import ModelTokenizer
from pdserve_runtime.contract import API_KEY_ENV
from pdserve_runtime.process.logs import FORMAT_ENV
from pdserve_runtime.web.errors import HttpError
from tests.support.checkpoints import write_checkpoint
from tests.support.pods import HOST, IMPATIENT, ModelPod, Router, VllmRouter, events
from tests.support.waiting import wait_for

KEY, POD_KEY, SECRET = "key-4f1c9a", "pod-key-90be3c", "zebra-7d20e1"
KEYS = f"# team a\nolder\n{KEY}  # search team\n"
AS_JSON = {FORMAT_ENV: "json"}


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "pod").write_text(POD_KEY)
    (folder / "api").write_text(KEYS)
    shared = {"env": AS_JSON, "pod_key_file": str(folder / "pod")}
    with (
        ModelPod(tiny_model, "prefill", **shared) as prefill,
        ModelPod(tiny_model, **shared) as decode,
        Router(prefill, decode, api_key_file=str(folder / "api"), **shared) as router,
    ):
        prefill.headers = decode.headers = {"Authorization": f"Bearer {POD_KEY}"}
        yield router.wait_pods(prefill, decode), prefill, decode


@contextmanager
def holding(file, text):
    """Gives a file other content, or with None removes it, for the length of the block."""
    file = Path(file)
    before = file.read_text()
    try:
        file.unlink() if text is None else file.write_text(text)
        yield
    finally:
        file.write_text(before)


def call(router, method, path, authorization=f"Bearer {KEY}", headers=None, **body):
    headers = {"Authorization": authorization} | (headers or {})
    return requests.request(method, router.url + path, json=body, headers=headers, timeout=120)


@pytest.mark.parametrize(
    "given",
    [None, "", "Bearer", "Bearer ", f"Bearer {KEY}x", KEY, "Bearer é"]
    + [f"Bearer {word}" for word in ("#", "team", "# team a", "search", POD_KEY)],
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


@pytest.mark.parametrize(
    ("keys", "fields", "cause"),
    [
        ("\n", {"needs_api_key": True}, "missing or empty"),
        (None, {"needs_api_key": True}, "missing or empty"),
        (None, {"api_key_file": "/absent/keys"}, "missing or empty"),
        ("# team a", {}, "each line begins with #"),
        (f"{KEY} team", {}, "line 1 has several words"),
        (KEY, {"api_key_file": "/absent/keys"}, "not both"),
    ],
)
def test_a_router_with_no_usable_key_does_not_start(keep, keys, fields, cause):
    router = keep(Router(env=keys and {API_KEY_ENV: keys}, **fields))
    assert router.process.wait(60) == 1
    assert "InvalidApiKey" in router.log and cause in router.log and KEY not in router.log


def total(router, name, **labels):
    families = text_string_to_metric_families(router.metrics_text())
    found = (one for family in families for one in family.samples if one.name == name)
    return sum(one.value for one in found if labels.items() <= one.labels.items())


def test_an_edit_to_the_keys_takes_effect_with_no_restart(served):
    router = served[0]

    def admitted():
        tried = ("older", KEY, "newer", "two")
        return {key for key in tried if call(router, "GET", "/v1/models", f"Bearer {key}").ok}

    with holding(router.config.api_key_file, f"{KEY}\nnewer # next\ntwo words\n"):
        assert admitted() == {KEY, "newer"}
        assert total(router, "pdserve_router_refused_key_lines") == 1
        assert "line 3 has several words" in router.log
    for emptied in ("", None):
        with holding(router.config.api_key_file, emptied):
            assert not admitted()
    assert admitted() == {"older", KEY}


def test_a_wrong_key_is_logged_and_counted_on_every_route(served):
    router, counter = served[0], "pdserve_router_key_refusals_total"
    counted, logged = total(router, counter), router.log.count("refused a wrong key")
    for method, path in [("POST", "/v1/completions"), ("GET", "/v1/models")]:
        assert call(router, method, path, f"Bearer {SECRET}").status_code == 401
    assert total(router, counter) == counted + 2
    assert router.log.count("refused a wrong key") == logged + 2 and SECRET not in router.log


@pytest.mark.parametrize(
    "options",
    [{}, {"stream": True}, {"stream": True, "stream_options": {"include_usage": True}}],
)
def test_a_keys_name_labels_its_requests_and_tokens(served, options):
    router = served[0]

    def totals():
        kinds = ("requests", "prompt_tokens", "completion_tokens")
        return [total(router, f"pdserve_router_{k}_total", key_name="search team") for k in kinds]

    wait_for(lambda: not total(router, "pdserve_router_requests_in_flight"), "earlier requests")
    expected = [count + more for count, more in zip(totals(), (1, 5, 14), strict=True)]
    body = {"prompt": "hello", "n": 2, "max_tokens": 7, "ignore_eos": True} | options
    response = call(router, "POST", "/v1/completions", **body)
    if options:
        assert any("usage" in one for one in events(response)) == ("stream_options" in options)
    wait_for(lambda: totals() == expected, expected, timeout=30)
    lines = [json.loads(line) for line in router.log.splitlines()]
    (line,) = (one for one in lines if one.get("request_id") == response.headers["X-Request-Id"])
    assert line["key_name"] == "search team"


def test_a_client_that_leaves_is_counted_for_what_it_was_sent(served):
    router = served[0]
    body = {"prompt": "hello", "n": 100, "max_tokens": 500, "ignore_eos": True, "stream": True}
    with holding(router.config.api_key_file, "brief # leaver"):
        headers = {"Authorization": "Bearer brief"}
        url = f"{router.url}/v1/completions"
        with requests.post(url, json=body, headers=headers, stream=True, timeout=120) as response:
            next(events(response))

    def counted(kind):
        return total(router, f"pdserve_router_{kind}_tokens_total", key_name="leaver")

    assert wait_for(lambda: counted("prompt"), "the request to be counted") == 5
    assert 0 < counted("completion") < 100 * 500


def test_each_key_has_its_own_prefixes(served):
    router, *pods = served

    def reused(key, **salt):
        before = [pod.status().counters.prompt_tokens_cached for pod in pods]
        body = {"prompt": list(range(100)), "max_tokens": 1} | salt
        assert call(router, "POST", "/v1/completions", f"Bearer {key}", **body).ok
        now = [pod.status().counters.prompt_tokens_cached for pod in pods]
        return [after > first for first, after in zip(before, now, strict=True)]

    asks = [(KEY, {}), ("older", {}), (KEY, {"cache_salt": "a"}), ("older", {"cache_salt": "a"})]
    assert [reused(key, **salt) for key, salt in asks] == [[False, False]] * 4
    assert [reused(key, **salt) for key, salt in asks] == [[True, True]] * 4
    refused = call(router, "POST", "/v1/completions", prompt="hi", cache_salt=7)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "cache_salt")


@pytest.mark.parametrize("given", [None, "Bearer ", f"Bearer {KEY}", f"Bearer {POD_KEY}x"])
def test_a_model_pod_answers_a_stranger_only_with_its_probes_and_metrics(served, given):
    routes = ("/v1/completions", "/v1/chat/completions", "/canary/offer", "/canary/pull", "/status")
    others = [("DELETE", "/leases/x"), ("GET", "/v1/models"), ("GET", "/other")]
    for pod in served[1:]:
        for method, path in [*(("POST", route) for route in routes), *others]:
            response = call(pod, method, path, given, prompt="hi")
            assert response.status_code == 401
            assert response.json()["error"]["code"] == "invalid_pod_key"
        for path in ("/livez", "/readyz", "/health", "/status", "/metrics"):
            assert call(pod, "GET", path, given).ok


def test_a_pod_accepts_every_line_of_its_key_and_nobody_once_it_has_none(served):
    decode = served[2]

    def admitted():
        tried = (POD_KEY, "next", "")
        return {key for key in tried if call(decode, "GET", "/v1/models", f"Bearer {key}").ok}

    with holding(decode.config.pod_key_file, f"next\r\n{POD_KEY}\r\n"):
        assert admitted() == {POD_KEY, "next"}
    for emptied in ("\n", None):
        with holding(decode.config.pod_key_file, emptied):
            assert not admitted()


def test_a_router_with_another_pod_key_names_that_cause(served, tmp_path, keep):
    (key := tmp_path / "key").write_text("another")
    router = keep(Router(served[2], env=IMPATIENT, pod_key_file=str(key))).wait_ready()
    answer = router.post(prompt="a")
    assert answer.status_code == 503 and "pod key" in answer.json()["error"]["message"]


def test_vllm_router_can_send_the_pod_key(served, keep):
    theirs = keep(VllmRouter(*served[1:], env={"OPENAI_API_KEY": POD_KEY})).wait_ready("/health")
    assert theirs.post(model="tiny", prompt="a", max_tokens=2).status_code == 200


def test_a_pod_that_lacks_its_key_does_not_start(tiny_model, keep):
    pod = keep(ModelPod(tiny_model, pod_key_file="/absent/key"))
    assert pod.fatal_cause() == "InvalidConfig: the pod key /absent/key is missing or empty"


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
        POD_KEY,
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

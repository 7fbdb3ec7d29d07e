"""FastDeploy specs that release 0.1.0 accepted still open, and what they set reaches the pod."""

import pytest

from tests.unit.operator.api.invalid_specs import FASTDEPLOY
from tests.unit.operator.builders import pod_template
from tests.unit.operator.test_fastdeploy import SAFE, flags_of, with_runtime


@pytest.mark.parametrize("router", [{}, {"apiKeySecret": {"name": "keys"}}], ids=["open", "keys"])
@pytest.mark.parametrize(
    ("args", "flag", "value"),
    [
        (["--tokenizer", "/models/other"], "tokenizer", "/models/other"),
        (["--chat-template=/models/a.jinja"], "chat_template", "/models/a.jinja"),
        (["--chat", "{{ messages }}"], "chat_template", "{{ messages }}"),
        (["--controller-port", "9000"], "controller_port", 9000),
        (["--enable-prefix-caching"], "enable_prefix_caching", True),
        (["--max-enc=100"], "max_encoder_cache", "100"),
        (["--max-processor-cache", "4"], "max_processor_cache", "4"),
        # FastDeploy does not start with a storage back end and no prefix cache.
        (["--kvcache-storage-backend=file"], "enable_prefix_caching", True),
    ],
)
def test_a_flag_in_args_is_honoured(router, args, flag, value):
    template = pod_template("prefill", **FASTDEPLOY, prefill={"args": args}, router=router)
    assert getattr(flags_of(template), flag) == value


@pytest.mark.parametrize("name", SAFE)
@pytest.mark.parametrize(
    "source", [{"value": "2"}, {"valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}]
)
def test_a_variable_replaces_our_default_and_no_other(name, source):
    (runtime,) = with_runtime(env=[{"name": name} | source])["spec"]["containers"]
    env = {variable.pop("name"): variable for variable in runtime["env"]}
    expected = {other: {"value": value} for other, value in SAFE.items()} | {name: source}
    assert env.items() > expected.items()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("env", None),
        ("args", ["--host", "0.0.0.0", "--enable-prefix"]),
        ("command", ["python", "-m", "mine"]),
        ("terminationMessagePolicy", "FallbackToLogsOnError"),
    ],
)
def test_a_pod_template_is_honoured(field, value):
    (runtime,) = with_runtime(**{field: value})["spec"]["containers"]
    assert runtime.get(field) == value

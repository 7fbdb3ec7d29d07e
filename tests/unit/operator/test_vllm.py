"""What a spec with `engine: vllm` becomes. tests/engines gives the same words to vLLM's parser."""

import json
import signal
import subprocess
import sys

import pytest
import yaml
from pydantic import ValidationError

from pdserve_cli.manifest import load_deployment
from pdserve_operator import render
from pdserve_operator.api import Defaults
from pdserve_operator.api.rules.vllm import RESERVED
from pdserve_operator.render.engines.stock import COMPILE_CACHE, with_console_file
from pdserve_operator.render.engines.vllm import ADDRESS_VARIABLES, FIXED_VARIABLES
from pdserve_runtime.contract import CONFIG_ENV, PodConfig
from pdserve_runtime.contract.vllm import AGREED_FLAGS, VllmSettings, agreed_flags
from tests.support.waiting import wait_for
from tests.unit.operator.api.invalid_specs import ACCEPTED_VLLM_ARGS, VLLM, with_adapters
from tests.unit.operator.builders import REPO, deployment, pod_template

ON_CPU = {"prefill": {"gpus": 0}, "decode": {"gpus": 0}}


def pod(role="decode", **spec):
    return pod_template(role, **VLLM | spec)["spec"]


def words(role="decode", **spec):
    command = pod(role, **spec)["containers"][0]["command"]
    return command[command.index("vllm") :]


def env_of(container):
    return {one["name"]: one.get("value", one.get("valueFrom")) for one in container["env"]}


def on_both(**role):
    return {"prefill": role, "decode": role}


def with_container(**fields):
    return {"decode": {"podTemplate": {"spec": {"containers": [{"name": "runtime", **fields}]}}}}


def revision(**spec):
    return render.revision(deployment(**VLLM | spec).spec)


def test_each_role_of_the_example_gets_its_own_width_and_kv_role():
    example = load_deployment(REPO / "examples/vllm-qwen3-32b.yaml")
    for role, width, kv_role in (("prefill", 2, "kv_producer"), ("decode", 4, "kv_consumer")):
        template = render.replica_set(example, role, Defaults())["spec"]["template"]
        (engine,) = template["spec"]["containers"]
        assert engine["resources"]["limits"] == {"nvidia.com/gpu": str(width)}
        assert f"--tensor-parallel-size={width}" in engine["command"]
        assert f"--kv-transfer-config.kv_role={kv_role}" in engine["command"]
        assert engine["args"] == example.spec.role(role).args


def test_defaults_leave_the_choice_to_vllm():
    assert not any(w.startswith(("--block", "--kv-cache", "--spec", "--enforce")) for w in words())
    assert "--block-size=32" in words(cache={"blockSize": 32})


def test_on_cpu_it_has_one_rank_and_compiles_nothing():
    (engine,) = pod(**ON_CPU)["containers"]
    assert {"--tensor-parallel-size=1", "--enforce-eager"} <= set(engine["command"])
    assert env_of(engine)["TORCHDYNAMO_DISABLE"] == "1" and "limits" not in engine["resources"]
    assert "TORCHDYNAMO_DISABLE" not in env_of(pod()["containers"][0])


def test_the_engine_reports_no_usage_knows_its_address_and_never_sees_the_token():
    found = pod(model={"name": "org/model", "tokenSecret": {"name": "hub"}})
    env = env_of(found["containers"][0])
    assert (env["VLLM_NO_USAGE_STATS"], env["DO_NOT_TRACK"]) == ("1", "1")
    assert [env[name]["fieldRef"]["fieldPath"] for name in ADDRESS_VARIABLES] == [
        "status.podIP"
    ] * 2
    assert "HF_TOKEN" not in env and "HF_TOKEN" in env_of(found["initContainers"][0])
    assert found["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][0] == "python3"


def test_an_adapter_on_the_hub_is_fetched_even_beside_a_model_on_a_volume():
    pairs = ("sql", "org/sql"), ("help", "/models/help")
    spec = with_adapters(*pairs, name="/models/base", volume={"emptyDir": {}})
    fetch, _ = pod(**spec)["initContainers"]
    config = PodConfig.model_validate_json(env_of(fetch)[CONFIG_ENV])
    folders = VllmSettings.model_validate(config.engine_settings).adapter_folders
    assert config.model.adapters == dict(pairs)
    assert folders == {"sql": "/tmp/weights/adapter-0", "help": "/models/help"}
    assert {f"{name}={folder}" for name, folder in folders.items()} <= set(words(**spec))


@pytest.mark.parametrize(("head", "method"), [("org/EAGLE-a", "eagle"), ("org/EAGLE3-a", "eagle3")])
def test_an_eagle_head_keeps_its_generation_though_it_loses_its_name(head, method):
    found = words(speculative={"method": "eagle", "model": head})
    assert f"--speculative-config.method={method}" in found
    assert "--speculative-config.model=/tmp/weights/draft" in found


def test_the_compile_cache_is_a_volume_that_a_claim_can_replace():
    claim = {"name": "compile-cache", "persistentVolumeClaim": {"claimName": "compiled"}}
    own, shared = pod(), pod(decode={"podTemplate": {"spec": {"volumes": [claim]}}})
    assert {"name": "compile-cache", "emptyDir": {}} in own["volumes"]
    assert claim in shared["volumes"] and len(shared["volumes"]) == len(own["volumes"])
    (engine,) = shared["containers"]
    assert {"name": "compile-cache", "mountPath": COMPILE_CACHE} in engine["volumeMounts"]
    for name in ("VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        assert env_of(engine)[name].startswith(f"{COMPILE_CACHE}/")


def test_a_refused_flag_is_named_with_its_reason_and_its_neighbours_pass():
    with pytest.raises(ValidationError, match=r"--allowed-local-media-path .*read files"):
        deployment(**VLLM, decode={"args": ["--allowed_local=/"]})
    assert pod(**on_both(args=ACCEPTED_VLLM_ARGS))["containers"][0]["args"] == ACCEPTED_VLLM_ARGS


@pytest.mark.parametrize("name", FIXED_VARIABLES)
def test_a_pod_template_cannot_set_a_variable_that_the_promise_needs(name):
    with pytest.raises(render.TemplateError, match=f"spec.decode.podTemplate.* {name}: "):
        pod(**with_container(env=[{"name": name, "value": "2"}]))


def test_a_key_in_a_secret_that_is_read_whole_cannot_lock_the_sidecar_out():
    (engine,) = pod(**with_container(envFrom=[{"secretRef": {"name": "vllm"}}]))["containers"]
    env = env_of(engine)  # the kubelet prefers `env` to `envFrom`
    assert (env["VLLM_API_KEY"], env["VLLM_DP_SIZE"]) == ("", "1")
    assert FIXED_VARIABLES.keys() - env.keys() == {"VLLM_CPU_KVCACHE_SPACE"}


def test_a_pod_template_sets_other_variables_but_not_the_command_line():
    found = pod(**with_container(env=[{"name": "UCX_TLS", "value": "rc"}]))
    assert env_of(found["containers"][0])["UCX_TLS"] == "rc"
    for field in ("command", "args"):
        with pytest.raises(render.TemplateError, match=f"cannot change the engine's {field}"):
            pod(**with_container(**{field: ["--port=1"]}))


@pytest.mark.parametrize(
    ("edit", "is_new"),
    [
        ({"decode": {"gpus": 2}}, True),
        (with_adapters(("sql", "org/sql")), True),
        (on_both(args=["--dtype", "float16"]), True),
        ({"prefill": {"gpus": 2}}, False),
        ({"decode": {"args": ["--gpu-memory-utilization=0.8"]}}, False),
        ({"decode": {"gpuResource": "nvidia.com/mig-3g.40gb"}}, False),
    ],
)
def test_what_starts_a_revision(edit, is_new):
    assert (revision(**edit) != revision()) == is_new
    assert any(pod(role, **edit) != pod(role) for role in ("prefill", "decode"))


@pytest.mark.parametrize("edit", [with_adapters(), on_both(gpuResource="nvidia.com/gpu")])
def test_spelling_out_a_default_replaces_no_pod(edit):
    before, after = (deployment(**VLLM | one) for one in ({}, edit))
    assert before.spec != after.spec
    for role in ("prefill", "decode"):
        old, new = (render.replica_set(one, role, Defaults()) for one in (before, after))
        assert old["metadata"]["name"] == new["metadata"]["name"]


def test_roles_must_agree_on_a_flag_in_any_spelling_unless_prefill_is_off():
    decode = {"args": ["--hf_overrides.a", "1", "--dty=half"]}
    pod(prefill={"args": ["--dtype", "half", "--hf-overrides.a=1"]}, decode=decode)
    pod(prefill={"replicas": 0}, decode=decode)
    with pytest.raises(render.TemplateError, match=r"same --dtype, --hf-overrides\.a as decode"):
        pod(decode=decode)


@pytest.mark.parametrize(
    ("given", "agreed"),
    [
        (["--kv-cache-dtype=fp8", "--seed", "-1"], {}),
        (["--dtype=half", "--dtype", "float"], {"--dtype": "float"}),
        (["--trust-remote-code"], {"--trust-remote-code": "true"}),
        (["--trust-remote-code", "--no-trust-remote"], {"--trust-remote-code": "false"}),
        (["-ac.backend", "X"], {"--attention-config.backend": "X"}),
        (["--hf-overrides.a+=1", "--hf-overrides.a+=2"], {"--hf-overrides.a+": "1 2"}),
    ],
)
def test_agreed_flags_are_read_as_vllm_reads_them(given, agreed):
    assert agreed_flags(given) == agreed


def test_the_console_is_shown_and_appended_and_the_engine_keeps_its_pid_and_words(tmp_path):
    (file := tmp_path / "console log").write_text("earlier\n")
    code = (
        "import json, os, signal, sys; print(json.dumps([os.getpid(), *sys.argv[1:]]), flush=True);"
        " print('oops', file=sys.stderr); signal.pause()"
    )
    odd = ["$(id) `id`", "a b", ""]
    command = [*with_console_file([sys.executable, "-c", code], str(file)), *odd]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as engine:
        try:
            wait_for(lambda: "oops\n" in file.read_text(), "both streams")
        finally:
            engine.terminate()
        shown, _ = engine.communicate(timeout=60)
    assert engine.returncode == -signal.SIGTERM
    assert shown == json.dumps([engine.pid, *odd]) + "\noops\n"
    assert file.read_text() == "earlier\n" + shown


def test_the_manuals_rdma_recipe_lets_the_sidecar_read_the_engines_files():
    """Linux opens /proc/PID/root only to a process that has every capability of that one."""
    section = (REPO / "docs/vllm.md").read_text().partition("### RDMA")[2]
    found = pod(**on_both(**yaml.safe_load(section.split("```")[1].removeprefix("yaml"))))
    for container in (found["containers"][0], found["initContainers"][-1]):
        assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]


def test_the_manual_lists_every_refused_or_agreed_name():
    names = [word for one in RESERVED for word in (*one.flags.split(), *one.keys)]
    page = (REPO / "docs/vllm.md").read_text()
    assert not [n for n in (*names, *AGREED_FLAGS, *FIXED_VARIABLES) if f"`{n}`" not in page]

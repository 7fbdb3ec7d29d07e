"""pdserve as a user installs it, in a clean environment outside the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pdserve_dev.pip_settings import PipSettings
from tests.cluster.workspace import NO_PODS, tiny_manifest
from tests.support.pods import Server, free_port
from tests.unit.operator.builders import REPO

pytestmark = pytest.mark.exclusive


def run(*command, cwd):
    # The cluster's network reaches no index, so packages come from what `make setup` cached.
    env = PipSettings.read().uv_environment() | {"UV_OFFLINE": "1"}
    return subprocess.check_output(command, cwd=cwd, env=env, text=True, timeout=240)


@pytest.fixture(scope="module", autouse=True)
def no_other_operator(cluster):
    with cluster.operator_stopped():
        yield


@pytest.fixture(params=["wheel", "git"])
def pdserve(request, tmp_path):
    source, venv, uv = tmp_path / "source", tmp_path / "venv", Path(sys.executable).with_name("uv")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=REPO).splitlines():
        if (REPO / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPO / name, source / name)
    pins = "--build-constraints=constraints.txt"
    if request.param == "wheel":
        run(uv, "build", pins, f"--python={sys.executable}", f"--out-dir={tmp_path}", cwd=source)
        url = next(tmp_path.glob("*.whl")).as_uri()
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
        for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "all"]):
            run("git", *step, cwd=source)
        url = f"git+{source.as_uri()}"
    run(uv, "venv", f"--python={sys.executable}", venv, cwd=tmp_path)
    install = ("pip", "install", f"--python={venv}", "--constraints=constraints.txt", pins)
    run(uv, *install, f"pdserve[cpu] @ {url}", cwd=source)
    shutil.rmtree(source)
    yield ["env", f"--chdir={tmp_path}", venv / "bin/pdserve"]
    shutil.rmtree(venv)


def test_it_serves_tokens_and_reconciles(pdserve, space, models, tmp_path):
    manifest = tiny_manifest(prefill={"replicas": 0})
    manifest["spec"]["model"] = {"name": str(models / "tiny")}
    (tmp_path / "chat.json").write_text(json.dumps(manifest))
    port = free_port()
    with Server([*pdserve, "local", "chat.json", f"--port={port}"], port) as local:
        assert len(local.wait_ready().complete("hello")["token_ids"]) == 24

    for surge, has_policy in ((1, True), (2, False)):
        chart = json.dumps({"networkPolicy": {"enabled": has_policy}})
        flags = [f"--namespace={space.namespace}", f"--defaults={chart}", f"--health-port={port}"]
        with Server([*pdserve, "operator", *flags], port):
            space.apply(tiny_manifest(**NO_PODS, rollout={"maxSurge": surge}))
            space.wait_reason("ScaledToZero")
            assert len(space.children("replicasets")) == 3
            assert len(space.children("networkpolicies")) == has_policy

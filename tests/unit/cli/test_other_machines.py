"""The command line on machines unlike this one, each a stand-in made by changing Python itself."""

import json
import subprocess
import sys
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from tests.unit.cli.test_explain import SHAPE
from tests.unit.cli.test_status_command import kubeconfig
from tests.unit.operator.builders import REPO

QUICKSTART = REPO / "examples/quickstart.yaml"
NO_PADDLE = "sys.modules['paddle'] = None"
ARM = f"{NO_PADDLE}; platform.machine = lambda: 'aarch64'"
MACOS = f"""
{NO_PADDLE}; sys.modules['cuda'] = None; platform.system = lambda: 'Darwin'
del os.sched_getaffinity, os.posix_fallocate, socket.TCP_USER_TIMEOUT, time.CLOCK_BOOTTIME
"""
NO_LIBGOMP = """
def refuse(event, arguments):
    if event == 'ctypes.dlopen' and 'libgomp' in str(arguments[0]):
        raise OSError('cannot open shared object file')
sys.addaudithook(refuse)
"""


def run_on(machine, *arguments, entry="app"):
    start = f"from pdserve_cli.main import {entry}; {entry}()"
    code = f"import os, platform, socket, sys, time\n{machine}\n{start}"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_macos_is_asked_for_no_cuda_package():
    def needed(platform):
        environment = {"sys_platform": platform, "extra": ""}
        found = map(Requirement, requires("pdserve"))
        return {one.name for one in found if not one.marker or one.marker.evaluate(environment)}

    assert needed("linux") - needed("darwin") == {"cuda-bindings"}


def test_render_works_on_macos(tmp_path):
    assert "kind: ReplicaSet" in run_on(MACOS, "render", QUICKSTART).stdout
    (tmp_path / "config.json").write_text(json.dumps(SHAPE))
    explain = ("render", "--explain", f"--model-folder={tmp_path}", REPO / "examples/one-gpu.yaml")
    assert "80Gi GPU" in run_on(MACOS, *explain).stdout


def test_kubectl_pd_gets_as_far_as_the_cluster_on_macos(tmp_path):
    arguments = ("--kubeconfig", kubeconfig(tmp_path, "dev"))
    here, there = (run_on(one, *arguments, entry="kubectl_plugin") for one in ("", MACOS))
    assert there.returncode == 1 and "127.0.0.1" in there.stderr
    assert there.stderr[:40] == here.stderr[:40] and "Traceback" not in there.stderr


@pytest.mark.parametrize(
    ("machine", "missing"),
    [
        (MACOS, "Linux, and this is Darwin"),
        (ARM, "Paddle 3.3, which has no wheel for aarch64"),
        (NO_PADDLE, 'Paddle; in the checkout, run `pip install ".[cpu]"`'),
        (NO_LIBGOMP, "libgomp.so.1 for Paddle; install the package libgomp1"),
    ],
    ids=["macos", "arm", "no-paddle", "no-libgomp"],
)
def test_local_says_what_is_missing_before_it_starts_anything(machine, missing):
    result = run_on(machine, "local", QUICKSTART)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(f"`pdserve local` needs {missing}")


@pytest.mark.parametrize(
    ("example", "missing"),
    [("vllm-mtp", "the command `vllm` on PATH"), ("fastdeploy-ernie", "another spec.engine")],
)
def test_local_says_what_a_stock_engine_lacks(example, missing):
    machine = f"{NO_PADDLE}; os.environ['PATH'] = '/nowhere'"
    result = run_on(machine, "local", REPO / f"examples/{example}.yaml")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(f"`pdserve local` needs {missing}")

"""How `pdserve local` shares this machine out among a stock engine's pods."""

from itertools import count

import pytest

from pdserve_cli.local import LocalError, _plan
from tests.unit.operator.api.invalid_specs import VLLM
from tests.unit.operator.builders import deployment

ROLES = {"prefill": {"replicas": 2, "gpus": 1}, "decode": {"gpus": 2, "args": ["--seed=1"]}}


def plan(folder):
    resource = deployment(**VLLM, **ROLES, model={"name": "/models/m"})
    return _plan(resource, 8000, folder, count(9000).__next__)


def test_each_engine_has_its_own_gpus_and_ports_and_the_roles_args(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7,8")
    pods = plan(tmp_path).pods
    engines = [program for program in pods if not program.port]
    assert [engine.env["CUDA_VISIBLE_DEVICES"] for engine in engines] == ["4", "5", "6,7"]
    assert len({engine.env["VLLM_NIXL_SIDE_CHANNEL_PORT"] for engine in engines}) == 3
    assert len({word for one in engines for word in one.command if word.startswith("--port")}) == 3
    assert [program.name for program in pods if "--seed=1" in program.command] == [
        "decode-0-engine"
    ]


def test_too_few_gpus_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(LocalError, match="the pods need 4 GPUs; CUDA_VISIBLE_DEVICES has 2"):
        plan(tmp_path)

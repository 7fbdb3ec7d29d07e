"""The tools on machines unlike this one. A shell script stands in for Docker's client."""

import ctypes
import os
import platform

import pytest

from pdserve_dev import kind, machine
from pdserve_dev.errors import ToolError
from pdserve_dev.kind import KindCluster
from pdserve_dev.namespaces.cluster import NamespaceCluster


@pytest.mark.parametrize(
    ("version", "buildx", "obstacle"),
    [
        ("echo amd64", "true", None),
        ("false", "true", "needs a Docker engine"),
        ("echo arm64", "true", "Paddle has no wheel for arm64"),
        ("echo amd64", "false", "needs Docker's buildx"),
    ],
)
def test_kind_is_chosen_only_where_it_can_build(tmp_path, monkeypatch, version, buildx, obstacle):
    docker = tmp_path / "docker"
    docker.write_text(f"#!/bin/sh\ncase $1 in version) {version};; buildx) {buildx};; esac\n")
    docker.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    found = KindCluster.obstacle()
    assert obstacle in found if obstacle else found is None


def test_the_root_folder_is_mounted_with_no_propagation_that_wsl2_refuses(monkeypatch):
    monkeypatch.setattr(kind, "_engine_shares_this_kernel", lambda: True)
    command = KindCluster().on_node_network(["true"])
    assert [word for word in command if word.startswith("--volume")] == ["--volume=/:/host"]


def test_the_namespace_cluster_does_not_start_on_arm(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert "Paddle has no wheel for aarch64" in NamespaceCluster.obstacle()


@pytest.mark.parametrize(("system", "processor"), [("Darwin", "arm64"), ("Linux", "aarch64")])
def test_set_up_names_a_system_that_cannot_run_the_engine(monkeypatch, system, processor):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(platform, "machine", lambda: processor)
    with pytest.raises(ToolError, match=f"needs Linux on x86_64, and this is {system} on"):
        machine.require_paddle_support("development")


def test_set_up_names_the_package_with_libgomp(monkeypatch):
    machine.require_paddle_support("development")
    load = ctypes.CDLL
    monkeypatch.setattr(ctypes, "CDLL", lambda name: load(f"absent-{name}"))
    with pytest.raises(ToolError, match="install the package libgomp1"):
        machine.require_paddle_support("development")

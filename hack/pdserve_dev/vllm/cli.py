"""hack/engines."""

import argparse
import os
from pathlib import Path

from pdserve_dev import commands, machine, paths, weights
from pdserve_dev.kind import KindCluster
from pdserve_dev.vllm import makers_image, network, private_build

_DESCRIPTION = """Install vLLM for CPU and a small model, and run CMD in a network namespace that
has only loopback. PDSERVE_TEST_VLLM names the `vllm` command, and PDSERVE_TEST_MODEL the model's
folder."""


def run() -> None:
    parser = argparse.ArgumentParser("hack/engines", description=_DESCRIPTION)
    parser.add_argument("command", metavar="CMD", nargs=argparse.PARSER)
    command = parser.parse_args().command
    machine.require_vllm_support()
    network.require_namespaces()
    vllm = install()
    weights.download_every_file()
    environment = os.environ | {
        "PATH": os.pathsep.join((str(paths.VENV_BIN), *os.get_exec_path())),
        "PYTHONNOUSERSITE": "1",  # the engine's Python would prefer the user's packages to its own
        "PDSERVE_TEST_VLLM": str(vllm),
        "PDSERVE_TEST_MODEL": str(weights.folder()),
    }
    commands.become(network.isolated(command), env=environment)


def install() -> Path:
    """Return the `vllm` command: the makers' where Docker answers, else the private build's."""
    if KindCluster.obstacle() is None:
        return makers_image.install()
    return private_build.install() / "bin/vllm"

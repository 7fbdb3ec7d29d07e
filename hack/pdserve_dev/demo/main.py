"""Runs the demo on the cluster, or with `pdserve local` where no cluster can start."""

import argparse
import os
import sys

from pdserve_dev import backends, commands, paths, release, weights
from pdserve_dev.demo import chat, in_cluster, local
from pdserve_dev.progress import say


def run() -> None:
    parser = argparse.ArgumentParser("hack/demo")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--mtp", action="store_true", help="run examples/mtp-fp8.yaml instead")
    choice.add_argument("--vllm", action="store_true", help="run a real vLLM on CPU instead")
    flags = parser.parse_args()
    if flags.vllm and (vllm := os.environ.get("PDSERVE_TEST_VLLM")):  # under hack/engines
        local.run_vllm(vllm)
        return
    try:
        cluster = backends.choose()
    except backends.NoClusterError as error:
        if flags.mtp:
            raise  # the example reads its head from a volume
        say(f"Using `pdserve local`, since {error}")
        if flags.vllm:
            isolated: commands.Command = [sys.executable, paths.HACK / "engines", sys.executable]
            commands.become([*isolated, paths.HACK / "demo", "--vllm"], env=os.environ)
        local.run_builtin()
        return
    if flags.mtp:
        weights.fit_mtp_head()
    with cluster.running(keep=False):
        release.install(cluster)
        if flags.mtp:
            release.create_claim(cluster, paths.MTP_HEAD)
            in_cluster.run(cluster, chat.WITH_MTP)
        elif flags.vllm:
            release.add_vllm(cluster)
            in_cluster.run(cluster, chat.WITH_VLLM)
        else:
            in_cluster.run(cluster, chat.QUICKSTART)

"""Runs the demo on the cluster, or with `pdserve local` where no cluster can start."""

import argparse

from pdserve_dev import backends, paths, release, weights
from pdserve_dev.demo import chat, in_cluster, local
from pdserve_dev.progress import say


def run() -> None:
    parser = argparse.ArgumentParser("hack/demo")
    parser.add_argument("--mtp", action="store_true", help="run examples/mtp-fp8.yaml instead")
    mtp = parser.parse_args().mtp
    try:
        cluster = backends.choose()
    except backends.NoClusterError as error:
        if mtp:
            raise  # the example reads its head from a volume
        say(f"Using `pdserve local`, since {error}")
        local.run()
        return
    if mtp:
        weights.fit_mtp_head()
    with cluster.running(keep=False):
        release.install(cluster)
        if mtp:
            release.create_claim(cluster, paths.MTP_HEAD)
        in_cluster.run(cluster, chat.WITH_MTP if mtp else chat.QUICKSTART)

"""Where the demo runs."""

from pdserve_dev import backends, release
from pdserve_dev.demo import in_cluster, local
from pdserve_dev.progress import say


def run() -> None:
    try:
        cluster = backends.choose()
    except backends.NoClusterError as error:
        say(f"Using `pdserve local`, since {error}")
        local.run()
        return
    with cluster.running(keep=False):
        release.install(cluster)
        in_cluster.run(cluster)

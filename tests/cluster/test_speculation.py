"""examples/mtp-fp8.yaml on real pods, with the tiny checkpoint in the fitted head's place."""

import pytest
import yaml

from tests.cluster.workspace import tiny_manifest
from tests.support.checkpoints import write_checkpoint
from tests.unit.operator.builders import REPO


@pytest.mark.slow
def test_the_mtp_layer_is_exported_transferred_and_drafted_with(space, models):
    write_checkpoint(models / "head", mtp=True).chmod(0o755)
    manifest = yaml.safe_load((REPO / "examples/mtp-fp8.yaml").read_text())
    manifest["spec"]["model"] = tiny_manifest()["spec"]["model"]
    manifest["spec"]["speculative"]["model"] = "/models/head"
    space.apply(manifest)
    space.wait_serving()

    for index in range(4):
        space.complete(f"The quick brown fox, number {index}")
    status = space.pod_status(space.pods("decode")[0])
    assert status["cache"]["tensors"] == {"main": 4, "mtp": 2, "scale": 6}
    assert (status["counters"]["pullsDone"], status["counters"]["pullsFailed"]) == (4, 0)
    assert status["counters"]["draftsAccepted"] > 0

"""A stored field that this release does not know stops the operator from acting on the rest."""

from datetime import UTC, datetime

import pytest

from pdserve_operator import render
from pdserve_operator.api import Defaults
from pdserve_operator.rollout.intent import Target, View, intent_of
from pdserve_operator.status.scalers import scaler_status
from tests.unit.operator.builders import manifest


@pytest.mark.parametrize(
    ("spec", "problem"),
    [({"replicsa": 3}, "spec.replicsa: .*replicas"), ({"role": "encode"}, "spec.role: ")],
)
def test_a_scaler_that_is_not_understood_scales_nothing(spec, problem):
    scaler = {
        "metadata": {"name": "more", "generation": 1, "creationTimestamp": "2026-01-01T00:00:00Z"},
        "spec": {"deployment": "chat", "role": "decode", "replicas": 1} | spec,
    }
    with pytest.raises(render.TemplateError, match=f"the PDScaler more: {problem}"):
        intent_of(View(manifest(), [scaler], []), Defaults(), datetime.now(UTC))
    (active,) = scaler_status(scaler, [scaler], [], Target(), "now").conditions
    assert (active.status, active.reason) == ("False", "InvalidSpec")

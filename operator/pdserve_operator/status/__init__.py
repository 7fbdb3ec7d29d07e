"""From what was observed to the resources' status. No I/O."""

from pdserve_operator.status.conditions import Target, build_status
from pdserve_operator.status.diagnosis import Finding, pod_failure, waiting_for
from pdserve_operator.status.scalers import active_scalers, scaler_status

__all__ = [
    "Finding",
    "Target",
    "active_scalers",
    "build_status",
    "pod_failure",
    "scaler_status",
    "waiting_for",
]

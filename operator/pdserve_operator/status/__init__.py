"""From what was observed to the resource's status. No I/O."""

from pdserve_operator.status.conditions import Target, build_status
from pdserve_operator.status.diagnosis import Finding

__all__ = ["Finding", "Target", "build_status"]

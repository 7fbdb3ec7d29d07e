"""From what was observed to the resources' status. No I/O."""

from pdserve_operator.status.conditions import build_status
from pdserve_operator.status.scalers import scaler_status

__all__ = ["build_status", "scaler_status"]

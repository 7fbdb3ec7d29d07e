"""Asks pods how they are: sets model pods' readiness gates, and learns what routers know."""

from pdserve_operator.readiness.keeper import GateKeeper
from pdserve_operator.readiness.routers import unrouted_pods

__all__ = ["GateKeeper", "unrouted_pods"]

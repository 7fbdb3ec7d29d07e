"""Mirrors each model pod's cache-ready signal into its readiness gate."""

from pdserve_operator.readiness.keeper import GateKeeper

__all__ = ["GateKeeper"]

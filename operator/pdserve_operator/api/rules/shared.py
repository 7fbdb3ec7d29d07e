"""What the rules of every engine are built from."""

from collections.abc import Callable
from typing import Any

from pdserve_operator.api.base import Rule
from pdserve_runtime.contract import ENGINES


def engine_rule(
    engine: str, field: str, message: str, cel: str, holds: Callable[[Any], bool]
) -> Rule:
    return Rule(
        field=field,
        message=message,
        cel=f"self.engine != '{engine}' || ({cel})",
        holds=lambda spec: spec.engine != engine or holds(spec),
    )


def transport_rule(engine: str) -> Rule:
    allowed = ENGINES[engine].transports
    return engine_rule(
        engine,
        "transfer.backend",
        f"the {engine} engine moves KV by {' or '.join(allowed)}",
        f"!has(self.transfer.backend) || self.transfer.backend in {list(allowed)}",
        lambda spec: spec.transfer.backend in (None, *allowed),
    )

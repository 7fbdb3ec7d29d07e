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


def image_rule(engine: str, needed: str) -> Rule:
    message = f"is required for the {engine} engine: {needed}"
    return engine_rule(engine, "image", message, "has(self.image)", lambda spec: bool(spec.image))


def lacks_adapters_and_plain_fp8(engine: str) -> tuple[Rule, ...]:
    return (
        engine_rule(
            engine,
            "model.adapters",
            f"the {engine} engine serves no LoRA adapters",
            "!has(self.model.adapters) || size(self.model.adapters) == 0",
            lambda spec: not spec.model.adapters,
        ),
        engine_rule(
            engine,
            "cache.dtype",
            f"the {engine} engine has no fp8; did you mean block_wise_fp8?",
            "self.cache.dtype != 'fp8'",
            lambda spec: spec.cache.dtype != "fp8",
        ),
    )

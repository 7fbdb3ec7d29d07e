"""The settings that the builtin engine refuses, because it could not honour them."""

from pdserve_operator.api.base import Rule
from pdserve_operator.api.names import MODEL_ROLES
from pdserve_operator.api.rules.shared import engine_rule
from pdserve_runtime.contract import Role


def _builtin_role(role: Role) -> Rule:
    return engine_rule(
        "builtin",
        f"{role}.gpus",
        "the builtin engine uses at most 1 GPU per pod",
        f"self.{role}.gpus <= 1",
        lambda spec: spec.role(role).gpus <= 1,
    )


RULES = (
    *map(_builtin_role, MODEL_ROLES),
    engine_rule(
        "builtin",
        "model.quantization",
        "the builtin engine does not quantise weights",
        "!has(self.model.quantization)",
        lambda spec: spec.model.quantization is None,
    ),
)

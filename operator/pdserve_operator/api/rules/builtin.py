"""The settings that the builtin engine refuses, because it could not honour them."""

from functools import partial

from pdserve_operator.api.base import Rule
from pdserve_operator.api.names import MODEL_ROLES
from pdserve_operator.api.rules.shared import engine_rule
from pdserve_runtime.contract import Role

_rule = partial(engine_rule, "builtin")


def _role_rule(role: Role) -> Rule:
    return _rule(
        f"{role}.gpus",
        "the builtin engine uses at most 1 GPU per pod",
        f"self.{role}.gpus <= 1",
        lambda spec: spec.role(role).gpus <= 1,
    )


RULES = (
    *map(_role_rule, MODEL_ROLES),
    _rule(
        "model.quantization",
        "the builtin engine does not quantise weights",
        "!has(self.model.quantization)",
        lambda spec: spec.model.quantization is None,
    ),
)

"""A number of pods, given as a count or as a percentage of a role's replicas."""

import re
from typing import Annotated

from pydantic import PlainValidator, WithJsonSchema

_PERCENTAGE = r"^(100|[1-9]?[0-9])%$"


def _check(value: object) -> int | str:
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, str) and re.fullmatch(_PERCENTAGE, value):
        return value
    raise ValueError('must be a number of pods, or a percentage such as "25%"')


_SCHEMA = {"x-kubernetes-int-or-string": True, "pattern": _PERCENTAGE, "minimum": 0, "maxLength": 4}
Allowance = Annotated[int | str, PlainValidator(_check), WithJsonSchema(_SCHEMA)]


def to_pods(allowance: int | str, replicas: int, *, round_up: bool) -> int:
    if isinstance(allowance, int):
        return allowance
    return (int(allowance.removesuffix("%")) * replicas + (99 if round_up else 0)) // 100

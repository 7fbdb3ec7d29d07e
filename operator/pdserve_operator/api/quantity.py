"""Kubernetes quantities, such as 500m or 2Gi."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

_NUMBER = r"([0-9]+(\.[0-9]*)?|\.[0-9]+)"
_WHOLE_UNITS = r"k|[MGTPE]|[KMGTPE]i|[eE][0-9]{1,2}"


def _quantity(units: str, example: str) -> tuple[BeforeValidator, WithJsonSchema]:
    pattern = f"^{_NUMBER}({units})?$"

    def to_text(value: object) -> str:
        # A CRD's schema has no type for "number or string", so 0.5 must be quoted.
        if type(value) not in (int, str) or not re.fullmatch(pattern, str(value)):
            raise ValueError(f"must be a whole number or a string such as {example}")
        return str(value)

    schema: dict[str, Any] = {"x-kubernetes-int-or-string": True, "pattern": pattern, "minimum": 0}
    return BeforeValidator(to_text), WithJsonSchema(schema)


_any_check, _any_schema = _quantity(f"m|{_WHOLE_UNITS}", '"500m", "0.5" or "2Gi"')
Quantity = Annotated[str, _any_check, _any_schema]

# A size may not end in "m": 512m is half a byte, and always a slip for 512M.
_bytes_check, _bytes_schema = _quantity(_WHOLE_UNITS, '"512Mi" or "2G"')
ByteQuantity = Annotated[str, _bytes_check, _bytes_schema]


def is_byte_quantity(text: str) -> bool:
    return bool(re.fullmatch(f"{_NUMBER}({_WHOLE_UNITS})?", text))


def to_bytes(quantity: str) -> int:
    # The Kubernetes client is imported late, since that takes half a second.
    from kubernetes.utils.quantity import parse_quantity

    return int(parse_quantity(quantity))  # type: ignore[no-untyped-call]

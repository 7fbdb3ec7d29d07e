"""Names the fault in a body that the fast parser refused, whose own messages can mislead."""

import json
import math
import re

from pdserve_runtime.web.errors import HttpError

_SURROGATE = re.compile("[\ud800-\udfff]")

_Fault = tuple[list[str | int], str]  # the keys that lead to a value, and what is wrong with it


def explain_bad_json(body: bytes | bytearray, error: Exception) -> HttpError:
    """The message quotes no value, since a value may be a prompt."""
    if not body.strip():
        return _not_an_object("it is empty")
    try:
        # This parser takes surrogates and NaN, so that they can be found in what it returns.
        value = json.loads(body.decode(errors="surrogatepass"))
    except UnicodeDecodeError as cause:
        return _not_an_object(f"byte {cause.start} is not UTF-8")
    except json.JSONDecodeError as cause:
        return _not_an_object(cause)
    except (ValueError, RecursionError):
        return _not_an_object(error)
    if not isinstance(value, dict):
        return _not_an_object("it is another kind of value")
    if not (fault := _find_fault(value)):
        return _not_an_object(error)
    keys, problem = fault
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:64]}" for key in keys)
    param = str(keys[0])[:64] if keys else None
    return HttpError(400, f"{path[1:] or 'the body'} {problem}", param=param)


def _find_fault(value: object) -> _Fault | None:
    if isinstance(value, float) and not math.isfinite(value):
        return [], "is NaN, infinite or too large, which JSON does not allow"
    if isinstance(value, str) and (found := _SURROGATE.search(value)):
        return [], f"has, at index {found.start()}, {_unpaired(found)}"
    if isinstance(value, dict) and (found := _SURROGATE.search("".join(value))):
        return [], f"has a key that has {_unpaired(found)}"
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            # A call for each of a million numbers would stall every stream.
            sound = type(item) is int or (type(item) is float and math.isfinite(item))
            if not sound and (fault := _find_fault(item)):
                return [key, *fault[0]], fault[1]
    return None


def _unpaired(found: re.Match[str]) -> str:
    return f"the unpaired surrogate \\u{ord(found[0]):04x}, which is half of a character"


def _not_an_object(cause: object) -> HttpError:
    return HttpError(400, f"the body must be a JSON object: {cause}")

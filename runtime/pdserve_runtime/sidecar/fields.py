"""What every stock engine's check of a client's fields is built from."""

from typing import Any

from pdserve_runtime.web.errors import HttpError

NAMES_CACHED_MEDIA = "it would name the cached images of other requests"


def unsupported(field: str, cause: str) -> HttpError:
    return HttpError(400, f"{field} is not supported: {cause}", param=field, code="unsupported")


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def check_media_url(field: str, url: object) -> None:
    if not (isinstance(url, str) and url.startswith("data:")):
        cause = "the pod fetches no address and reads no file for a client; send a data: URL"
        raise unsupported(field, cause)

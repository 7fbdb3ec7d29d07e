"""Errors in the shape that OpenAI clients read."""

from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

REFUSAL_CODES = _DRAINING, _NOT_READY, _WRONG_POD = "draining", "not_ready", "wrong_pod"
# This optional header names the pod that a request is for, since an address can pass to another.
INCARNATION_HEADER = "X-Pdserve-Incarnation"


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        for_log: str = "",
    ) -> None:
        super().__init__(message)
        self.status, self._param, self.code = status, param, code
        self.for_log = for_log or message

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {"message": str(self), "type": kind, "param": self._param, "code": self.code}
        }

    def response(self) -> web.Response:
        headers = {"Retry-After": "1"} if self.status in (429, 503) else None
        if self.status == 401:
            headers = {"WWW-Authenticate": "Bearer"}
        return web.json_response(self.body(), status=self.status, headers=headers)


def overloaded(cause: str) -> HttpError:
    return HttpError(429, f"{cause}; try again shortly", code="overloaded")


@web.middleware
async def openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except HttpError as error:
        return error.response()
    except web.HTTPClientError as error:
        return HttpError(error.status, f"{request.method} {request.path}: {error.text}").response()


def draining() -> HttpError:
    return HttpError(503, "this pod is draining", code=_DRAINING)


def not_ready(cause: str = "this pod is not ready; see its /status") -> HttpError:
    return HttpError(503, cause, code=_NOT_READY)


def check_incarnation(request: web.Request, ours: str) -> None:
    if request.headers.get(INCARNATION_HEADER, ours) != ours:
        raise HttpError(503, "another pod has this address now", code=_WRONG_POD)

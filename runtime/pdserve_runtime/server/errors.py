"""Errors in the shape that OpenAI clients read."""

from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler


class ApiError(Exception):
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


def overloaded(cause: str) -> ApiError:
    return ApiError(429, f"{cause}; try again shortly", code="overloaded")


@web.middleware
async def openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return error.response()
    except web.HTTPClientError as error:
        return ApiError(error.status, f"{request.method} {request.path}: {error.text}").response()

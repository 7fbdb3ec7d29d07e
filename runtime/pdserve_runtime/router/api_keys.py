"""The optional API key. Probes need none."""

import hashlib
import os

from aiohttp import web
from aiohttp.typedefs import Handler

from pdserve_runtime.contract import API_KEY_ENV
from pdserve_runtime.errors import FatalError
from pdserve_runtime.web.errors import HttpError


def require_api_key(app: web.Application) -> None:
    # Keys are compared as digests, so that the time of a comparison reveals nothing of a key.
    accepted = {_digest(key) for key in os.environ.get(API_KEY_ENV, "").split()}
    if not accepted:
        raise FatalError("InvalidApiKey", f"router.apiKeySecret is set, but {API_KEY_ENV} is empty")

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "POST" or request.path not in ("/livez", "/readyz", "/health"):
            scheme, _, key = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or _digest(key.strip()) not in accepted:
                message = "send a valid key, as `Authorization: Bearer KEY`"
                raise HttpError(401, message, code="invalid_api_key")
        return await handler(request)

    app.middlewares.append(check)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()

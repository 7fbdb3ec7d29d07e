"""Gives each request an id that follows it from pod to pod, and one line in each log."""

import asyncio
import logging
import re
import secrets
import time

from aiohttp import web
from aiohttp.typedefs import Handler

from pdserve_runtime.process import logs

CHAT_ROUTE, TEXT_ROUTE = COMPLETION_ROUTES = "/v1/chat/completions", "/v1/completions"
RESPONSES_ROUTE = "/v1/responses"
ID_HEADER = "X-Request-Id"
ARRIVED, STATUS = web.RequestKey("arrived", float), web.RequestKey("status", int)
LOG_FIELDS = web.RequestKey("log_fields", dict)  # what else the request's line should say
_CLIENT_LEFT = 499  # the status that nginx logs when a client leaves
_FIT_FOR_A_LOG = re.compile(r"[\w.:=-]{1,128}", re.ASCII)

log = logging.getLogger(__name__)


def is_completion(request: web.Request) -> bool:
    return request.method == "POST" and request.path in (*COMPLETION_ROUTES, RESPONSES_ROUTE)


@web.middleware
async def trace(request: web.Request, handler: Handler) -> web.StreamResponse:
    if not is_completion(request):
        return await handler(request)
    given = request.headers.get(ID_HEADER, "")
    token = logs.request_id.set(given if _FIT_FOR_A_LOG.fullmatch(given) else secrets.token_hex(16))
    request[ARRIVED], request[STATUS] = time.monotonic(), 500
    try:
        response = await handler(request)
        request[STATUS] = response.status
        if not response.prepared:
            response.headers[ID_HEADER] = logs.request_id.get()
        return response
    except asyncio.CancelledError:
        request[STATUS] = _CLIENT_LEFT
        raise
    finally:
        seconds = round(time.monotonic() - request[ARRIVED], 3)
        more = request.get(LOG_FIELDS, {})
        log.info(request.path, extra=logs.fields(status=request[STATUS], seconds=seconds, **more))
        logs.request_id.reset(token)

"""How a pod says that it did not start on a request, so that the router may take it elsewhere."""

from aiohttp import web

from pdserve_runtime.server.errors import ApiError

CODES = _DRAINING, _NOT_READY, _WRONG_POD = "draining", "not_ready", "wrong_pod"
# Optional. Names the pod that a request is meant for, since an address can pass to another.
INCARNATION_HEADER = "X-Pdserve-Incarnation"


def draining() -> ApiError:
    return ApiError(503, "this pod is draining", code=_DRAINING)


def not_ready(cause: str = "this pod is not ready; see its /status") -> ApiError:
    return ApiError(503, cause, code=_NOT_READY)


def check_incarnation(request: web.Request, ours: str) -> None:
    if request.headers.get(INCARNATION_HEADER, ours) != ours:
        raise ApiError(503, "another pod has this address now", code=_WRONG_POD)

"""A model pod's /readyz, /health, /livez and /status."""

from aiohttp import web

from pdserve_runtime.contract import MAX_STATUS_WAIT_SECONDS, READY_HOLD_SECONDS
from pdserve_runtime.pod.state import PodState
from pdserve_runtime.web.errors import HttpError


def probe_routes(state: PodState) -> list[web.RouteDef]:
    async def readyz(request: web.Request) -> web.Response:
        # Only a starting pod holds the probe open. The kubelet should learn of a failure at once.
        hold = _seconds(request, "hold", READY_HOLD_SECONDS)
        await state.wait(lambda: state.phase != "Starting", hold)
        return await health(request)

    async def health(_: web.Request) -> web.Response:
        code = 200 if state.phase == "Ready" else 503
        return web.Response(status=code, text=f"{state.phase}: {state.stage}\n")

    async def livez(_: web.Request) -> web.Response:
        if not state.alive:
            return web.Response(status=503, text="the engine's container must restart\n")
        return web.Response(text="alive\n")

    async def status(request: web.Request) -> web.Response:
        wait = _seconds(request, "wait", MAX_STATUS_WAIT_SECONDS)
        await state.wait(lambda: state.version != request.query.get("after"), wait)
        return web.json_response(text=state.status().model_dump_json())

    return [
        web.get("/readyz", readyz),
        web.get("/health", health),  # vLLM's routers ask for this route
        web.get("/livez", livez),
        web.get("/status", status),
    ]


def _seconds(request: web.Request, name: str, most: float) -> float:
    try:
        seconds = float(request.query.get(name, most))
    except ValueError:
        seconds = -1
    if not seconds >= 0:
        raise HttpError(400, f"{name} must be a number of seconds", param=name)
    return min(seconds, most)

"""What the router serves, on its two ports."""

from aiohttp import web

from pdserve_runtime.contract import RouterCounters, RouterStatus, StaticDiscovery
from pdserve_runtime.router.relay import Relay
from pdserve_runtime.server.service import models_route


def client_routes(relay: Relay) -> list[web.RouteDef]:
    async def livez(_: web.Request) -> web.Response:
        return web.Response(text="alive\n")

    async def readyz(_: web.Request) -> web.Response:
        ready, serving = relay.pods.ready, len(relay.pods.serving())
        if isinstance(relay.config.discovery, StaticDiscovery):
            # With no cluster, this is the only place to ask whether everything is up.
            ready = ready and serving == len(relay.config.discovery.addresses)
        return web.Response(status=200 if ready else 503, text=f"model pods ready: {serving}\n")

    return [
        web.get("/livez", livez),
        web.get("/readyz", readyz),
        web.get("/health", readyz),
        models_route(relay.models.served),
        web.post("/v1/chat/completions", relay.complete),
        web.post("/v1/completions", relay.complete),
    ]


def admin_routes(relay: Relay) -> list[web.RouteDef]:
    async def status(_: web.Request) -> web.Response:
        found = RouterStatus(
            pods=sorted(pod.address for pod in relay.pods.serving()),
            counters=RouterCounters(**relay.counters),
        )
        return web.json_response(text=found.model_dump_json())

    return [web.get("/status", status)]

"""What the supervisor's and the router's Prometheus metrics share."""

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.registry import Collector

# These buckets, in seconds, reach from one token on a GPU to a long prompt on a CPU.
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


def new_registry() -> CollectorRegistry:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


def metrics_route(registry: CollectorRegistry, collector: Collector) -> web.RouteDef:
    """Serves the registry, and what `collector` reads at each scrape from counts kept elsewhere."""
    registry.register(collector)
    return web.get("/metrics", make_aiohttp_handler(registry))

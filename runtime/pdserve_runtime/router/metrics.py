"""The router's Prometheus metrics: what clients got, and what it took to get it."""

import time
from collections.abc import Iterator

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from pdserve_runtime.router.relay import Relay
from pdserve_runtime.web.metrics import BUCKETS, metrics_route, new_registry
from pdserve_runtime.web.tracing import ARRIVED, STATUS, is_completion

_COUNTERS = {
    "prefill_retries": "Further tries at a prefill.",
    "decode_retries": "Further tries at a decode of which the client had nothing yet.",
    "recomputes": "Prompts left to decode, because no prefill pod could serve.",
    "resumes": "Streams carried on at another pod.",
    "failures": "Requests that ended in a 5xx or an error event.",
}


class RouterMetrics:
    def __init__(self, relay: Relay) -> None:
        self._relay, registry = relay, new_registry()
        self._requests = Counter(
            "pdserve_router_requests", "Completion requests.", ["code"], registry=registry
        )
        for code in (200, 429):  # a series must exist at 0 for its first increase to show
            self._requests.labels(code)
        self._in_flight = Gauge(
            "pdserve_router_requests_in_flight", "Completion requests.", registry=registry
        )
        self._first_token = Histogram(
            "pdserve_router_time_to_first_token_seconds",
            "Of streams, with prefill and transfer.",
            registry=registry,
            buckets=BUCKETS,
        )
        self.route = metrics_route(registry, self)

    def install(self, app: web.Application) -> None:
        @web.middleware
        async def count(request: web.Request, handler: Handler) -> web.StreamResponse:
            if not is_completion(request):
                return await handler(request)
            try:
                with self._in_flight.track_inprogress():
                    return await handler(request)
            finally:
                self._requests.labels(request[STATUS]).inc()

        async def time_stream(request: web.Request, response: web.StreamResponse) -> None:
            if not isinstance(response, web.Response):  # a stream begins with its first token
                self._first_token.observe(time.monotonic() - request[ARRIVED])

        app.middlewares.insert(0, count)  # `count` must run outside `trace`, which sets STATUS
        app.on_response_prepare.append(time_stream)

    def collect(self) -> Iterator[Metric]:
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"pdserve_router_{name}", meaning, self._relay.counters[name])
        roles = [pod.role for pod in self._relay.pods.serving()]
        pods = GaugeMetricFamily("pdserve_router_pods", "Pods in use.", labels=["pod_role"])
        for role in ("prefill", "decode"):
            pods.add_metric([role], roles.count(role))
        yield pods

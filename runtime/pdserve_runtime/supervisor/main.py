"""Starts a model pod's supervisor."""

import sys
from contextlib import AsyncExitStack
from functools import partial

from prometheus_client import CollectorRegistry

from pdserve_runtime import logs
from pdserve_runtime.contract import PodConfig
from pdserve_runtime.errors import FatalError
from pdserve_runtime.options import parse_options
from pdserve_runtime.process import read_config
from pdserve_runtime.server.metrics import metrics_route, new_registry
from pdserve_runtime.server.service import listen
from pdserve_runtime.supervisor.drain import drain_on_sigterm
from pdserve_runtime.supervisor.ending import run_and_exit
from pdserve_runtime.supervisor.engine import Engine
from pdserve_runtime.supervisor.metrics import read_metrics
from pdserve_runtime.supervisor.probes import probe_routes


def engine_of(config: PodConfig, registry: CollectorRegistry) -> Engine:
    """Imported late, since a sidecar has no use for the tokenizer or numpy."""
    if config.fastdeploy:
        from pdserve_runtime.sidecar.engine import Sidecar

        return Sidecar(config, config.fastdeploy)
    from pdserve_runtime.supervisor.pod import Pod

    return Pod(config, parse_options(sys.argv[1:]), registry)


async def supervise() -> None:
    config = read_config(PodConfig)
    registry = new_registry()
    engine = engine_of(config, registry)
    metrics = metrics_route(registry, partial(read_metrics, engine.state))
    routes = [*probe_routes(engine.state), metrics, *engine.routes()]
    drain_on_sigterm(engine.state, config.drain_timeout_seconds)
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        await enter(listen(config, config.port, routes, body_budget=engine.body_budget))
        if config.admin_port is not None:
            await enter(listen(config, config.admin_port, [metrics]))
        try:
            await engine.run()
        except FatalError as error:
            engine.state.stop(error.failure)
            raise


def main() -> None:
    logs.configure("supervisor")
    run_and_exit(supervise)

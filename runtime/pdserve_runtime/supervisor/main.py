"""Starts a model pod, and records why it ended."""

import asyncio
import logging
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import uvloop

from pdserve_runtime import logs
from pdserve_runtime.contract import Failure, PodConfig
from pdserve_runtime.errors import FatalError
from pdserve_runtime.options import parse_options
from pdserve_runtime.server.api import Api
from pdserve_runtime.server.service import listen, read_config
from pdserve_runtime.supervisor.canary import CanaryLink
from pdserve_runtime.supervisor.drain import counted, drain_on_sigterm
from pdserve_runtime.supervisor.pod import Pod
from pdserve_runtime.supervisor.probes import probe_routes
from pdserve_runtime.supervisor.state import PodState

TERMINATION_LOG = Path("/dev/termination-log")


async def supervise() -> None:
    config = read_config(PodConfig)
    options = parse_options(sys.argv[1:])
    state = PodState(config)
    api, canary = Api(config.model.served_name), CanaryLink()
    drain_on_sigterm(state, config.drain_timeout_seconds)
    routes = probe_routes(state) + counted(state, api.routes() + canary.routes())
    async with listen(config.host, config.port, routes):
        try:
            with tempfile.TemporaryDirectory(prefix="pdserve-") as folder:
                await Pod(config, state, api, canary).run(options, Path(folder))
        except FatalError as error:
            state.stop(error.failure)
            raise


def record(failure: Failure) -> None:
    logging.error("%s", failure.termination_message())
    # The kubelet makes the file, so outside a pod there is none to write.
    with suppress(FileNotFoundError), TERMINATION_LOG.open("r+") as file:
        file.write(failure.termination_message())


async def _supervise_and_exit() -> NoReturn:
    code = 1
    try:
        await supervise()
    except asyncio.CancelledError:
        code = 0
    except FatalError as error:
        record(error.failure)
    except Exception as error:
        logging.exception("the supervisor failed")
        record(Failure(reason="SupervisorCrashed", message=repr(error)))
    os._exit(code)  # a normal exit would wait for the thread of an unfinished download


def main() -> None:
    logs.configure("supervisor")
    uvloop.run(_supervise_and_exit())

"""Records why a container's first process ended."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import uvloop

from pdserve_runtime.contract import Failure
from pdserve_runtime.errors import FatalError

TERMINATION_LOG = Path("/dev/termination-log")


def run_and_exit(work: Callable[[], Awaitable[None]]) -> None:
    uvloop.run(_run_and_exit(work))


async def _run_and_exit(work: Callable[[], Awaitable[None]]) -> NoReturn:
    code = 1
    try:
        with suppress(asyncio.CancelledError):
            await work()
        code = 0
    except FatalError as error:
        _record(error.failure)
    except Exception as error:
        logging.exception("the supervisor failed")
        _record(Failure(reason="SupervisorCrashed", message=repr(error)))
    os._exit(code)  # a normal exit would wait for the thread of an unfinished download


def _record(failure: Failure) -> None:
    logging.error("%s", failure.termination_message())
    # The kubelet makes the file, so outside a pod there is none to write.
    with suppress(FileNotFoundError), TERMINATION_LOG.open("r+") as file:
        file.write(failure.termination_message())

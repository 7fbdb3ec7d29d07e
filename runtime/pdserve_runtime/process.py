"""How a container's first process gets its settings, and how a process is told to stop."""

import asyncio
import os
import signal
from collections.abc import Callable
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from pdserve_runtime.contract import CONFIG_ENV
from pdserve_runtime.errors import FatalError

Config = TypeVar("Config", bound=BaseModel)


def read_config(kind: type[Config]) -> Config:
    try:
        return kind.model_validate_json(os.environ.get(CONFIG_ENV, ""))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, [CONFIG_ENV, *first["loc"]]))
        raise FatalError("InvalidConfig", f"{where}: {first['msg']}") from error


def cancel_on_signals(first: Callable[[], None] = lambda: None) -> None:
    """SIGTERM or SIGINT cancels the calling task, once, so that its clean-up is not cut short."""
    task = asyncio.current_task()
    assert task is not None

    def stop() -> None:
        if not task.cancelling():
            first()
            task.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)

"""Picks the transfer back end. There is no falling back from one to the other."""

from collections.abc import Callable
from typing import NoReturn

from pdserve_runtime.cache.arena import Arena
from pdserve_runtime.cache.layout import Layout
from pdserve_runtime.errors import FatalError
from pdserve_runtime.launch import Launch
from pdserve_runtime.transfer.backend import Backend
from pdserve_runtime.transfer.nixl.backend import NixlBackend
from pdserve_runtime.transfer.zmq_backend import ZmqBackend


def open_backend(
    launch: Launch,
    arena: Arena,
    layout: Layout,
    incarnation: str,
    abort: Callable[[FatalError], NoReturn],
) -> Backend:
    if launch.config.transfer_backend == "nixl":
        return NixlBackend(arena, layout, launch.config.device, launch.options, incarnation, abort)
    return ZmqBackend(arena, layout)

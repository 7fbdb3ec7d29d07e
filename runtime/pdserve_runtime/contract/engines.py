"""What each engine can do. The operator and the router ask this, and never compare names."""

from typing import Literal, NamedTuple

EngineName = Literal["builtin", "fastdeploy"]


class Abilities(NamedTuple):
    transports: tuple[str, ...]  # its default first
    decodes_alone: bool  # a decode pod can compute a prompt itself
    moves_canary: bool


ENGINES: dict[EngineName, Abilities] = {
    "builtin": Abilities(("zmq", "nixl"), decodes_alone=True, moves_canary=True),
    "fastdeploy": Abilities(("rdma",), decodes_alone=False, moves_canary=False),
}

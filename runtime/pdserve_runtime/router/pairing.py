"""Picks the pods for a request."""

import random
from dataclasses import dataclass

from pdserve_runtime.contract import Role
from pdserve_runtime.router.pods import Pod

# Holding the whole prompt outweighs this many requests in flight. A decode pod saves only a pull.
_PREFIX_WORTH: dict[Role, float] = {"prefill": 2.5, "decode": 0.5}


@dataclass(frozen=True)
class Route:
    prefill: Pod | None  # None: the decode pod computes the prompt
    decode: Pod


def choose_route(pods: list[Pod], hashes: list[int], *, hand_off: bool) -> Route | None:
    """Prefers a revision with both roles, and never pairs two revisions or two fingerprints."""
    prefills, decodes = _with_role(pods, "prefill"), _with_role(pods, "decode")
    offered = {_identity(pod) for pod in prefills}
    paired = [pod for pod in decodes if _identity(pod) in offered]
    if not decodes:
        return None
    decode = _cheapest(paired or decodes, hashes, "decode")
    if not (paired and hand_off):
        return Route(None, decode)
    peers = [pod for pod in prefills if _identity(pod) == _identity(decode)]
    return Route(_cheapest(peers, hashes, "prefill"), decode)


def _with_role(pods: list[Pod], role: Role) -> list[Pod]:
    return [pod for pod in pods if pod.status and pod.status.role == role]


def _identity(pod: Pod) -> tuple[str, str]:
    assert pod.status is not None and pod.status.cache is not None
    return pod.status.revision, pod.status.cache.fingerprint


def _cheapest(pods: list[Pod], hashes: list[int], role: Role) -> Pod:
    def cost(pod: Pod) -> tuple[float, float]:
        return pod.in_flight - _PREFIX_WORTH[role] * pod.prefixes.share(hashes), random.random()

    return min(pods, key=cost)

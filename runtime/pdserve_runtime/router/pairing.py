"""Picks the pods for a request."""

import random
from dataclasses import dataclass

from pdserve_runtime.contract import Abilities, Role
from pdserve_runtime.router.pods import Identity, Pod, able_decodes

# The requests in flight that a cached prompt outweighs. On a decode pod it saves only a pull.
_PREFIX_WORTH: dict[Role, float] = {"prefill": 2.5, "decode": 0.5}


@dataclass(frozen=True)
class Route:
    prefill: Pod | None  # None: the decode pod computes the prompt
    decode: Pod
    # These are copied from the decode pod: after a long prefill, another may have its address.
    identity: Identity
    incarnation: str
    abilities: Abilities


def choose_route(pods: list[Pod], hashes: list[int], *, hand_off: bool) -> Route | None:
    """Prefers a revision with both roles, and pairs only pods of one identity."""
    if not (decodes := able_decodes(pods)):
        return None
    decode = _cheapest(decodes, hashes, "decode")
    hand_off = hand_off or not decode.abilities.decodes_alone
    prefill = choose_prefill(pods, decode.identity, hashes) if hand_off else None
    return Route(prefill, decode, decode.identity, decode.incarnation, decode.abilities)


def choose_prefill(pods: list[Pod], identity: Identity, hashes: list[int]) -> Pod | None:
    peers = [pod for pod in pods if pod.role == "prefill" and pod.identity == identity]
    return _cheapest(peers, hashes, "prefill") if peers else None


def _cheapest(pods: list[Pod], hashes: list[int], role: Role) -> Pod:
    def cost(pod: Pod) -> tuple[float, float]:
        return pod.in_flight - _PREFIX_WORTH[role] * pod.prefixes.share(hashes), random.random()

    return min(pods, key=cost)

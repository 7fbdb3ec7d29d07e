"""How many pods each ReplicaSet should have next. Pure arithmetic on what was observed.

The current sets get all their replicas at once. The old sets of a role keep as many pods as the
current set still lacks in Ready ones. So a spec that never turns Ready takes nothing down, and
since no step waits for health, the next edit takes effect at once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pdserve_operator.api.names import MODEL_ROLES, PodRole


@dataclass(frozen=True, kw_only=True)
class SetState:
    """One ReplicaSet. One that is yet to be created has no replicas."""

    name: str
    role: PodRole
    revision: str
    replicas: int = 0
    ready: int = 0
    recovering: int = 0  # not Ready, but they were a moment ago
    needs_room: bool = False  # it has a pod for which no node, or no quota, has enough left


def plan(
    *,
    wanted: Mapping[PodRole, int],
    current: Mapping[PodRole, SetState],
    old: Sequence[SetState],
) -> dict[str, int]:
    """Replicas by ReplicaSet name. `old` is ordered from oldest to newest."""
    replicas = {state.name: wanted[role] for role, state in current.items()}
    if _router_must_wait(wanted, current, old):
        replicas[current["router"].name] = min(current["router"].replicas, wanted["router"])

    needs_room = any(current[role].needs_room for role in MODEL_ROLES)
    # Old pods pair only with each other, so they stay until the new ones can pair too,
    # unless the missing role is waiting for the room that they hold.
    can_take_over = needs_room or all(current[r].ready or not wanted[r] for r in MODEL_ROLES)
    for role, state in current.items():
        lacking = wanted[role] - (state.ready if can_take_over else 0)
        if role == "router" and not wanted["decode"]:
            lacking = 0  # with nothing behind it, no router turns Ready
        olds = [other for other in old if other.role == role]
        replicas |= _share(max(lacking, 0), olds, make_room=needs_room and role != "router")
    return replicas


def _router_must_wait(
    wanted: Mapping[PodRole, int], current: Mapping[PodRole, SetState], old: Sequence[SetState]
) -> bool:
    """A new revision's router may expect a model name that no pod serves yet."""
    revision = current["router"].revision
    replaces_one = any(s.role == "router" and s.replicas and s.revision != revision for s in old)
    return replaces_one and wanted["decode"] > 0 and current["decode"].ready == 0


def _share(budget: int, sets: Sequence[SetState], *, make_room: bool) -> dict[str, int]:
    """Spend the budget on Ready pods first, then on those that may yet recover."""
    kept = {}
    for state in sets:
        kept[state.name] = min(state.ready, state.replicas, budget)
        budget -= kept[state.name]
    for state in sets:
        more = min(state.replicas - kept[state.name], budget)
        if make_room:
            more = min(more, state.recovering)
        kept[state.name] += more
        budget -= more
    return kept

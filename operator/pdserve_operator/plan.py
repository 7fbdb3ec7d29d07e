"""How many pods each ReplicaSet should have next. Pure arithmetic on what was observed.

For each role, old sets keep the Ready pods that the budget still needs, and the current set gets
the room that is left under replicas + surge. No step depends on an earlier one or waits for
health, so the next edit or a revert takes effect at once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil

from pdserve_operator.api.names import MODEL_ROLES, POD_ROLES, PodRole


@dataclass(frozen=True)
class Budget:
    replicas: int
    surge: int
    unavailable: int


@dataclass(frozen=True, kw_only=True)
class SetState:
    """One ReplicaSet. One that is yet to be created has no replicas."""

    name: str
    role: PodRole
    revision: str
    replicas: int = 0
    ready: int = 0
    proven: int = 0  # Ready, verified with a peer, and known to every router
    recovering: int = 0  # not Ready, but they were a moment ago
    needs_room: bool = False  # it has a pod for which no node, or no quota, has enough left
    failing: bool = False  # it has a pod that fails for another reason


def plan(
    *,
    budgets: Mapping[PodRole, Budget],
    current: Mapping[PodRole, SetState],
    old: Sequence[SetState],
) -> dict[str, int]:
    """Replicas by ReplicaSet name. `old` is ordered from oldest to newest."""
    if not budgets["decode"].replicas:  # then no other pod turns Ready, so there is no waiting
        emptied = {state.name: 0 for state in old}
        return emptied | {state.name: budgets[role].replicas for role, state in current.items()}

    revision = current["decode"].revision
    replaced = {s.role for s in old if s.replicas and s.revision != revision}
    # Old pods pair only with each other, so a new revision moves both roles as one.
    together = not replaced.isdisjoint(MODEL_ROLES)
    groups: list[Sequence[PodRole]] = [[role] for role in POD_ROLES]
    if together:
        groups = [MODEL_ROLES, ["router"]]
    old = _most_useful_first(old, current, budgets)
    replicas: dict[str, int] = {}
    for roles in groups:
        replicas |= _step(
            {role: budgets[role] for role in roles}, current, [s for s in old if s.role in roles]
        )
    if "router" in replaced and not current["decode"].ready:
        # Routers serve any revision, so a bad one need not cost a restart of them.
        routers = current["router"]
        replicas[routers.name] = min(replicas[routers.name], routers.replicas)
    return replicas


def _step(
    budgets: Mapping[PodRole, Budget], current: Mapping[PodRole, SetState], old: Sequence[SetState]
) -> dict[str, int]:
    """For roles that move together."""
    wanted = [current[role] for role, budget in budgets.items() if budget.replicas]
    needs_room = any(state.needs_room for state in wanted)
    # Until one new pod of each role works, risk no more than it takes to find out.
    on_trial = not all(state.proven for state in wanted) and any(map(_serving, old))
    stalled = on_trial and any(state.failing for state in wanted) and not needs_room

    lacking = {}
    for role, budget in budgets.items():
        spare = int(not budget.surge) if on_trial and not needs_room else budget.unavailable
        proven = min(current[role].proven, current[role].replicas)
        lacking[role] = max(0, budget.replicas - spare - proven)
    # Pods kept beyond the budget's need would hold the very room that new ones wait for.
    needed = lacking if needs_room else _in_step(lacking, budgets)

    replicas: dict[str, int] = {}
    for role, budget in budgets.items():
        olds = [state for state in old if state.role == role]
        kept = _keep_serving(needed[role], olds, may_grow=stalled)
        ceiling = budget.replicas + budget.surge
        new = min(budget.replicas, ceiling - sum(kept.values()))
        if on_trial and not current[role].proven:
            new = min(new, max(1, current[role].replicas))
        if not needs_room:
            kept = _keep_starting(min(needed[role], ceiling - new), olds, kept)
        replicas |= kept | {current[role].name: new}
    return replicas


def _in_step(
    lacking: Mapping[PodRole, int], budgets: Mapping[PodRole, Budget]
) -> dict[PodRole, int]:
    """Each role keeps as large a share of old pods as the slowest, but leaves room for one new.

    Rounding up means that the old revision loses its last prefill pod with its last decode pod.
    """
    behind = max(Fraction(lacking[role], budget.replicas or 1) for role, budget in budgets.items())
    return {
        role: min(ceil(behind * budget.replicas), max(0, budget.replicas + budget.surge - 1))
        for role, budget in budgets.items()
    }


def _keep_serving(needed: int, sets: Sequence[SetState], *, may_grow: bool) -> dict[str, int]:
    kept = dict.fromkeys((state.name for state in sets), 0)
    for count in (_ready, _serving):
        for state in sets:
            kept[state.name] += min(count(state) - kept[state.name], needed - sum(kept.values()))
    if may_grow and (working := next(filter(_ready, sets), None)):
        kept[working.name] += needed - sum(kept.values())  # so that scaling up works in a stall
    return kept


def _keep_starting(most: int, sets: Sequence[SetState], kept: dict[str, int]) -> dict[str, int]:
    """Room that nothing else wants goes to old pods that may yet turn Ready."""
    kept = dict(kept)
    for state in sets:
        if not state.failing:
            more = min(state.replicas - kept[state.name], most - sum(kept.values()))
            kept[state.name] += max(0, more)
    return kept


def _most_useful_first(
    old: Sequence[SetState], current: Mapping[PodRole, SetState], budgets: Mapping[PodRole, Budget]
) -> list[SetState]:
    """The same order of revisions for both roles, so that the pods which stay can pair."""
    everything = [*old, *current.values()]

    def coverage(revision: str) -> Fraction:
        return min(
            Fraction(
                sum(_serving(s) for s in everything if (s.revision, s.role) == (revision, role)),
                budgets[role].replicas,
            )
            for role in MODEL_ROLES
            if budgets[role].replicas
        )

    ages = [state.revision for state in old]
    return sorted(old, key=lambda state: (-coverage(state.revision), ages.index(state.revision)))


def _ready(state: SetState) -> int:
    return min(state.ready, state.replicas)  # a set that was just scaled down still shows more


def _serving(state: SetState) -> int:
    return min(state.ready + state.recovering, state.replicas)

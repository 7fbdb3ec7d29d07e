"""One deployment as it is, and what its spec and its PDScalers ask for. No I/O."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from pdserve_operator import render
from pdserve_operator.api import Defaults, PDDeployment
from pdserve_operator.api.names import KIND, POD_ROLES, SCALER_KIND, PodRole
from pdserve_operator.fleet import PodSet, pod_sets
from pdserve_operator.objects import Key, Object, is_terminating, name_of, uid_of
from pdserve_operator.status import Target, active_scalers
from pdserve_operator.store import Store


@dataclass(frozen=True)
class View:
    parent: Object
    scalers: list[Object]
    sets: list[PodSet]


@dataclass(frozen=True)
class Intent:
    deployment: PDDeployment
    target: Target
    replica_sets: list[Object]
    supporting: list[Object]


def view_of(store: Store, key: Key) -> View | None:
    """None if the deployment is gone or going. Owner references then remove its children."""
    parent = next(iter(store.of(key, KIND)), None)
    if parent is None or is_terminating(parent):
        return None
    sets = pod_sets(uid_of(parent), store.of(key, "ReplicaSet"), store.of(key, "Pod"))
    return View(parent, store.of(key, SCALER_KIND), sets)


def intent_of(view: View, chart: Defaults, now: datetime) -> Intent:
    deployment = PDDeployment.model_validate(view.parent)
    spec = deployment.spec
    pinned = render.pinned_defaults(deployment, (s.replica_set for s in view.sets), chart)
    desired = {role: render.replica_set(deployment, role, pinned) for role in POD_ROLES}
    scaled = {role: s["spec"]["replicas"] for role, s in active_scalers(view.scalers).items()}
    target = Target(
        revision=render.revision(spec),
        replicas={role: scaled.get(role, spec.replicas(role)) for role in POD_ROLES},
        set_names={role: name_of(obj) for role, obj in desired.items()},
        pending_defaults=render.pending_defaults(deployment, pinned, chart),
        decodes_alone=spec.abilities.decodes_alone,
    )
    deadline = now - timedelta(seconds=spec.startup_timeout_seconds)
    overdue: dict[PodRole, int] = {
        role: sum(s.overdue(deadline) for s in view.sets if s.role == role) for role in POD_ROLES
    }
    supporting = render.supporting_objects(deployment, chart, overdue)
    return Intent(deployment, target, list(desired.values()), supporting)


def resizes_live_sets(view: View, target: Target) -> bool:
    return any(not target.is_current(s) or s.replicas != target.replicas[s.role] for s in view.sets)

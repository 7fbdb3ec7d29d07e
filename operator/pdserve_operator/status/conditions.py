"""Ready, Progressing and Degraded, and the line that `kubectl get pd` shows."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pdserve_operator.api import Condition, RoleStatus, Status
from pdserve_operator.api.names import POD_ROLES, PodRole
from pdserve_operator.fleet import PodSet, is_ready
from pdserve_operator.objects import Object, condition_of, name_of
from pdserve_operator.status.diagnosis import Finding, failures, waiting_for
from pdserve_runtime.contract import HTTP_PORT

_HEADLINE_LENGTH = 120


@dataclass(frozen=True, kw_only=True)
class Target:
    """What the spec asks for. It is empty when the spec cannot be rendered."""

    revision: str | None = None
    replicas: Mapping[PodRole, int] = field(default_factory=dict)
    set_names: frozenset[str] = frozenset()
    pending_defaults: Sequence[str] = ()


def build_status(
    *, parent: Object, target: Target, sets: Sequence[PodSet], blocker: Finding | None, now: str
) -> Status:
    """`blocker` is whatever kept the operator from applying the spec."""
    current = [pod_set for pod_set in sets if pod_set.name in target.set_names]
    old = [pod_set for pod_set in sets if pod_set.name not in target.set_names]
    # Old pods' failures are not reported: they would outlive the edit that mends them.
    failure = blocker or next((found for s in current for found in failures(s)), None)
    unfinished = failure or _unfinished(target, current, old)
    can_serve = _ready(sets, "decode") > 0 and _ready(sets, "router") > 0
    if can_serve:
        readiness = _serving(parent, target, sets)
    else:
        readiness = unfinished or Finding("ScaledToZero", "decode or router has no replicas")

    def condition(kind: str, holds: bool, finding: Finding) -> Condition:
        before = condition_of(parent, kind)
        unchanged = before.get("status") == str(holds)
        return Condition(
            type=kind,
            status="True" if holds else "False",
            reason=finding.reason,
            message=finding.message,
            observed_generation=parent["metadata"]["generation"],
            last_transition_time=before["lastTransitionTime"] if unchanged else now,
        )

    complete = Finding("Complete", "every pod matches the spec")
    healthy = Finding("NoFailure", "no pod reports a failure")
    headline = unfinished or readiness
    note = "newer chart defaults wait for rollout.restartedAt; " if target.pending_defaults else ""
    return Status(
        observed_generation=parent["metadata"]["generation"],
        reason=headline.reason,
        message=textwrap.shorten(note + headline.message, _HEADLINE_LENGTH, placeholder=" ..."),
        revision=target.revision,
        pending_defaults=list(target.pending_defaults) or None,
        prefill=_role_status("prefill", target, sets),
        decode=_role_status("decode", target, sets),
        router=_role_status("router", target, sets),
        conditions=[
            condition("Ready", can_serve, readiness),
            condition("Progressing", unfinished is not None, unfinished or complete),
            condition("Degraded", failure is not None, failure or healthy),
        ],
    )


def _ready(sets: Sequence[PodSet], role: PodRole) -> int:
    return sum(pod_set.ready for pod_set in sets if pod_set.role == role)


def _serving(parent: Object, target: Target, sets: Sequence[PodSet]) -> Finding:
    if target.replicas.get("prefill") and not _ready(sets, "prefill"):
        return Finding("DecodeOnly", "no prefill pod is Ready, so decode pods do their own prefill")
    host = f"{name_of(parent)}.{parent['metadata']['namespace']}"
    return Finding("Serving", f"http://{host}:{HTTP_PORT}/v1")


def _unfinished(target: Target, current: Sequence[PodSet], old: Sequence[PodSet]) -> Finding | None:
    reason = "RollingOut" if old else "Starting"
    for role in POD_ROLES:
        pods = [pod for pod_set in current if pod_set.role == role for pod in pod_set.active]
        wanted = target.replicas[role]
        can_turn_ready = role != "router" or target.replicas["decode"] > 0
        if can_turn_ready and (late := next((p for p in pods if not is_ready(p)), None)):
            return Finding(reason, f"{name_of(late)}: {waiting_for(late)}")
        if len(pods) != wanted:
            return Finding(reason, f"{role} has {len(pods)} pods of the current spec, not {wanted}")
    if old:
        return Finding(reason, f"waiting for the pods of {old[0].name} to stop")
    return None


def _role_status(role: PodRole, target: Target, sets: Sequence[PodSet]) -> RoleStatus:
    mine = [pod_set for pod_set in sets if pod_set.role == role]
    return RoleStatus(
        replicas=sum(len(pod_set.active) for pod_set in mine),
        ready_replicas=_ready(sets, role),
        updated_replicas=sum(len(s.active) for s in mine if s.name in target.set_names),
        summary=f"{_ready(sets, role)}/{target.replicas.get(role, '?')}",
    )

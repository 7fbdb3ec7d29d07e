"""A deployment's live ReplicaSets and their pods, as the planner and the status see them."""

from collections.abc import Iterable
from dataclasses import dataclass

from pdserve_operator.api.names import POD_ROLES, REVISION_LABEL, ROLE_LABEL, PodRole
from pdserve_operator.objects import (
    Object,
    condition_of,
    controller_uid,
    is_terminating,
    name_of,
    uid_of,
)
from pdserve_operator.plan import SetState


def is_ready(pod: Object) -> bool:
    return not is_terminating(pod) and condition_of(pod, "Ready").get("status") == "True"


def unschedulable_message(pod: Object) -> str | None:
    scheduled = condition_of(pod, "PodScheduled")
    return scheduled.get("message", "") if scheduled.get("reason") == "Unschedulable" else None


@dataclass(frozen=True)
class PodSet:
    replica_set: Object
    pods: list[Object]  # terminating ones included, since they still hold their GPUs

    @property
    def name(self) -> str:
        return name_of(self.replica_set)

    @property
    def role(self) -> PodRole:
        role: PodRole = self.replica_set["spec"]["selector"]["matchLabels"][ROLE_LABEL]
        return role

    @property
    def active(self) -> list[Object]:
        return [pod for pod in self.pods if not is_terminating(pod)]

    @property
    def ready(self) -> int:
        return sum(is_ready(pod) for pod in self.pods)

    @property
    def create_failure(self) -> str | None:
        """Why the API server refuses this set's pods, if it does."""
        failure = condition_of(self.replica_set, "ReplicaFailure")
        return failure.get("message", "") if failure.get("status") == "True" else None

    def state(self) -> SetState:
        return SetState(
            name=self.name,
            role=self.role,
            revision=self.replica_set["metadata"]["labels"].get(REVISION_LABEL, ""),
            replicas=self.replica_set["spec"]["replicas"],
            ready=self.ready,
            needs_room="exceeded quota" in (self.create_failure or "")
            or any(unschedulable_message(pod) is not None for pod in self.active),
        )


def pod_sets(owner_uid: str, replica_sets: Iterable[Object], pods: list[Object]) -> list[PodSet]:
    """The sets that the deployment owns, oldest first. Labels alone prove nothing."""
    unfinished = [p for p in pods if p["status"].get("phase") not in ("Failed", "Succeeded")]
    unfinished.sort(key=name_of)
    return [
        PodSet(found, [pod for pod in unfinished if controller_uid(pod) == uid_of(found)])
        for found in sorted(replica_sets, key=lambda s: s["metadata"]["creationTimestamp"])
        if controller_uid(found) == owner_uid
        and found["spec"]["selector"].get("matchLabels", {}).get(ROLE_LABEL) in POD_ROLES
    ]

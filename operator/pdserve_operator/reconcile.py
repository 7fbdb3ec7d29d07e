"""One pass over one PDDeployment: read, render, plan, apply, report."""

import asyncio
from datetime import UTC, datetime

from pydantic import ValidationError

from pdserve_operator import events, render
from pdserve_operator.api import Defaults, PDDeployment, describe_errors
from pdserve_operator.api.names import DEPLOYMENT_LABEL, KIND, POD_ROLES, PodRole
from pdserve_operator.children import Applied, Blocked, Children
from pdserve_operator.fleet import PodSet, pod_sets
from pdserve_operator.kube import Kube, timestamp
from pdserve_operator.objects import (
    Key,
    Object,
    condition_of,
    created_at,
    is_terminating,
    name_of,
    uid_of,
)
from pdserve_operator.plan import SetState, plan
from pdserve_operator.readiness import GateKeeper
from pdserve_operator.status import Finding, Target, build_status


class Reconciler:
    def __init__(self, kube: Kube, gates: GateKeeper, chart_defaults: Defaults) -> None:
        self._kube = kube
        self._gates = gates
        self._chart_defaults = chart_defaults
        self._applied: dict[Key, Applied] = {}

    @property
    def known(self) -> list[Key]:
        """Deployments that existed when they were last reconciled."""
        return list(self._applied)

    async def reconcile(self, key: Key) -> None:
        """Raises if the pass should be tried again."""
        parent = await self._kube.get(KIND, *key)
        if parent is None or is_terminating(parent):
            # Owner references remove the children.
            self._gates.follow(key, [])
            self._applied.pop(key, None)
            return
        children = Children(self._kube, parent, self._applied.setdefault(key, {}))
        sets = await self._read_sets(key, parent)
        # Before anything that can fail: running pods need their gates whatever the spec says.
        self._gates.follow(key, [pod for pod_set in sets for pod in pod_set.active])

        try:
            deployment = PDDeployment.model_validate(parent)
            target, desired = self._render(deployment, sets)
        except (ValidationError, render.TemplateError) as error:
            lines = describe_errors(error) if isinstance(error, ValidationError) else [str(error)]
            await self._report(parent, Target(), sets, Finding("InvalidSpec", "; ".join(lines)))
            return
        try:
            await _converge(children, render.supporting_objects(deployment), target, desired, sets)
        except Blocked as blocked:
            await self._report(parent, target, sets, blocked.finding)
            raise
        await self._report(parent, target, sets, None)

    async def _read_sets(self, key: Key, parent: Object) -> list[PodSet]:
        selector = f"{DEPLOYMENT_LABEL}={key.name}"
        replica_sets, pods = await asyncio.gather(
            self._kube.find("ReplicaSet", key.namespace, selector),
            self._kube.find("Pod", key.namespace, selector),
        )
        return pod_sets(uid_of(parent), replica_sets, pods)

    def _render(
        self, deployment: PDDeployment, sets: list[PodSet]
    ) -> tuple[Target, dict[PodRole, Object]]:
        chart = self._chart_defaults
        pinned = render.pinned_defaults(deployment, (s.replica_set for s in sets), chart)
        desired = {role: render.replica_set(deployment, role, pinned) for role in POD_ROLES}
        target = Target(
            revision=render.revision(deployment.spec),
            replicas={role: deployment.spec.replicas(role) for role in POD_ROLES},
            set_names=frozenset(map(name_of, desired.values())),
            pending_defaults=render.pending_defaults(deployment, pinned, chart),
        )
        return target, desired

    async def _report(
        self, parent: Object, target: Target, sets: list[PodSet], blocker: Finding | None
    ) -> None:
        built = build_status(
            parent=parent, target=target, sets=sets, blocker=blocker, now=timestamp()
        )
        status, before = built.model_dump(exclude_none=True), parent.get("status", {})
        if status == before:
            return
        written = await self._kube.set_field(parent, "/status", status, "status")
        if status["reason"] != before.get("reason"):
            degraded = condition_of(written, "Degraded")
            failed = degraded["status"] == "True"
            message = (degraded if failed else status)["message"]
            await events.record(self._kube, parent, status["reason"], message, warning=failed)


async def _converge(
    children: Children,
    supporting: list[Object],
    target: Target,
    desired: dict[PodRole, Object],
    sets: list[PodSet],
) -> None:
    now = datetime.now(UTC)
    observed = {pod_set.name: pod_set.state(now) for pod_set in sets}
    current = {
        role: observed.get(name_of(obj))
        or SetState(name=name_of(obj), role=role, revision=target.revision or "")
        for role, obj in desired.items()
    }
    old = [pod_set for pod_set in sets if pod_set.name not in target.set_names]
    replicas = plan(wanted=target.replicas, current=current, old=[observed[s.name] for s in old])

    for obj in desired.values():
        obj["spec"]["replicas"] = replicas[name_of(obj)]
    live = await children.apply_all([*supporting, *desired.values()], [s.replica_set for s in sets])
    (account,) = (obj for obj in live if obj["kind"] == "ServiceAccount")
    (routers,) = (obj for obj in live if name_of(obj) == name_of(desired["router"]))
    if created_at(routers) < created_at(account) and not is_terminating(routers):
        # Its pods' tokens died with the account that this one replaces. The next pass renews them.
        await children.delete(routers)
    for pod_set in old:
        if replicas[pod_set.name] != observed[pod_set.name].replicas:
            await children.scale(pod_set.replica_set, replicas[pod_set.name])
        elif not (replicas[pod_set.name] or pod_set.pods or is_terminating(pod_set.replica_set)):
            await children.delete(pod_set.replica_set)

"""Writes to a deployment's children: only to those that it owns, and only when they differ."""

import asyncio
from collections.abc import Sequence

from pdserve_operator import events
from pdserve_operator.kube import FIELD_MANAGER, ApiError, Kube
from pdserve_operator.objects import (
    Object,
    controller_uid,
    digest,
    is_terminating,
    name_of,
    uid_of,
)
from pdserve_operator.status import Finding

# By child: hashes of what was last applied and of what the API server made of it. While both
# still match there is nothing to write. Losing this costs one apply that changes nothing.
Applied = dict[str, tuple[str, str]]

# Server-side apply leaves alone what others add. Here an addition is damage too.
_EXCLUSIVE_FIELDS = {"ReplicaSet": "template", "Service": "ports"}

# A race or an outage, and not the spec's fault. Not 500: that is how apply refuses a bad field.
_PASSING_ERRORS = (None, 401, 404, 409, 429, 502, 503, 504)


class Blocked(Exception):
    """The spec cannot be applied, for a reason that the user should see."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.finding = Finding(reason, message)


class Children:
    """The writes of one reconcile."""

    def __init__(self, kube: Kube, parent: Object, applied: Applied) -> None:
        self._kube = kube
        self._parent = parent
        self._applied = applied

    async def apply_all(self, desired: Sequence[Object], known: Sequence[Object]) -> list[Object]:
        """Returns the live children. `known` holds those that the caller has read already."""
        by_title = {_title(obj): obj for obj in known}
        live = await asyncio.gather(*(self._read(obj, by_title) for obj in desired))
        # Check every name before the first write, or the router might be bound to another's Role.
        for found in live:
            if found and controller_uid(found) != uid_of(self._parent):
                message = f"{_title(found)} exists and does not belong to this PDDeployment"
                raise Blocked("NameConflict", message)
        for title in self._applied.keys() - map(_title, desired):
            del self._applied[title]
        return [await self._apply(*pair) for pair in zip(desired, live, strict=True)]

    async def scale(self, replica_set: Object, replicas: int) -> None:
        await self._kube.set_field(replica_set, "/spec/replicas", replicas, "scale")
        await self._record("Scaled", f"{_title(replica_set)} to {replicas}")

    async def delete(self, child: Object) -> None:
        await self._kube.delete(child)
        await self._record("Deleted", _title(child))

    async def _read(self, obj: Object, known: dict[str, Object]) -> Object | None:
        address = obj["kind"], obj["metadata"]["namespace"], name_of(obj)
        return known.get(_title(obj)) or await self._kube.get(*address)

    async def _apply(self, desired: Object, live: Object | None) -> Object:
        title, wanted = _title(desired), digest(desired)
        last = self._applied.get(title)
        if live and (is_terminating(live) or last == (wanted, _content(live))):
            return live
        try:
            result = await self._write(desired, live)
        except ApiError as error:
            if error.code in _PASSING_ERRORS:
                raise
            raise Blocked("ChildRejected", f"{title}: {error}") from error
        self._applied[title] = wanted, _content(result)
        if live is None:
            await self._record("Created", title)
        elif _content(result) != _content(live):
            await self._record("Repaired" if last and last[0] == wanted else "Updated", title)
        return result

    async def _write(self, desired: Object, live: Object | None) -> Object:
        owner = {
            "apiVersion": self._parent["apiVersion"],
            "kind": self._parent["kind"],
            "name": name_of(self._parent),
            "uid": uid_of(self._parent),
            "controller": True,
            "blockOwnerDeletion": True,
        }
        metadata = desired["metadata"] | {"ownerReferences": [owner]}
        if live:
            metadata["uid"] = uid_of(live)  # fails if another object has taken the name since
            field = _EXCLUSIVE_FIELDS.get(desired["kind"])
            if field and _edited_by_others(live, field):
                await self._kube.set_field(live, f"/spec/{field}", desired["spec"][field])
        else:
            # No object has this version, so the apply can create one but never take one over.
            metadata["resourceVersion"] = "1"
        return await self._kube.apply(desired | {"metadata": metadata})

    async def _record(self, reason: str, message: str) -> None:
        await events.record(self._kube, self._parent, reason, message)


def _title(obj: Object) -> str:
    return f"{obj['kind']} {name_of(obj)}"


def _content(obj: Object) -> str:
    """A hash of all that an edit can change, and of nothing that changes by itself."""
    metadata = {field: obj["metadata"].get(field) for field in ("uid", "labels", "annotations")}
    return digest(obj | {"metadata": metadata, "status": None})


def _edited_by_others(obj: Object, field: str) -> bool:
    return any(
        entry["manager"] != FIELD_MANAGER and f"f:{field}" in entry["fieldsV1"].get("f:spec", {})
        for entry in obj["metadata"].get("managedFields", [])
    )

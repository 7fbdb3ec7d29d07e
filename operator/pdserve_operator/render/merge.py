"""Lays a podTemplate over our pod, by Kubernetes' strategic merge. The Python client has none."""

from typing import Any

from pdserve_operator.objects import Object

# Lists that merge item by item, and the field that identifies an item. Others are replaced.
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}
# A variable or volume has one source, and a hook or probe one handler, so none is merged.
_REPLACED_WHOLE = {"env", "volumes", "preStop", "startupProbe"}


class TemplateError(ValueError):
    """A spec or podTemplate that cannot be rendered. The message starts with the field's path."""


def overlay_pod(ours: Object, theirs: Object, path: str) -> Object:
    """Merge the user's pod spec over ours, keeping what readiness depends on."""
    pod = strategic_merge(ours, theirs, path)
    (main,) = ours["containers"]
    containers = {container["name"]: container for container in pod.get("containers", [])}
    if main["name"] not in containers:
        raise TemplateError(f"{path}.containers: cannot remove the container {main['name']!r}")
    for name, container in containers.items():
        if "image" not in container:
            raise TemplateError(
                f"{path}.containers: {name!r} has no image; to change ours, name {main['name']!r}"
            )

    keep_probes(main, containers[main["name"]])
    if gates := ours.get("readinessGates"):
        added = [gate for gate in pod.get("readinessGates", []) if gate not in gates]
        pod["readinessGates"] = gates + added
    return pod


def keep_probes(ours: Object, merged: Object) -> None:
    """A podTemplate may tune our probes' timings. It may also bring its own startup probe."""
    for probe in ("readinessProbe", "livenessProbe"):
        if probe in ours:
            merged[probe] = (merged.get(probe) or ours[probe]) | {"httpGet": ours[probe]["httpGet"]}
    if "startupProbe" in ours:
        given = merged.get("startupProbe", {})
        is_whole = given.keys() & {"httpGet", "exec", "tcpSocket", "grpc"}
        merged["startupProbe"] = given if is_whole else ours["startupProbe"] | given


def strategic_merge(base: Object, patch: Object, path: str) -> Object:
    """`base` with `patch` laid over it. A null removes a field, as does `$patch: delete`."""
    directive = patch.get("$patch", "merge")
    if directive not in ("merge", "replace"):
        raise TemplateError(f"{path}: `$patch: {directive}` has no meaning here")
    merged = {} if directive == "replace" else dict(base)
    for field, value in patch.items():
        if field == "$patch":
            continue
        if value is None or _deletes(value):
            merged.pop(field, None)
        else:
            merged[field] = _merge_field(field, merged.get(field), value, f"{path}.{field}")
    return merged


def _merge_field(field: str, base: Any, patch: Any, path: str) -> Any:
    if isinstance(base, dict | list) and not isinstance(patch, type(base)):
        raise TemplateError(f"{path}: must be a {'list' if isinstance(base, list) else 'mapping'}")
    if isinstance(patch, dict):
        merges = isinstance(base, dict) and field not in _REPLACED_WHOLE
        return strategic_merge(base if merges else {}, patch, path)
    if isinstance(patch, list) and field in _MERGE_KEYS:
        return _merge_items(field, base or [], patch, path)
    return patch


def _merge_items(field: str, base: list[Object], patch: list[Any], path: str) -> list[Object]:
    key = _MERGE_KEYS[field]
    items = {item[key]: item for item in base}
    for index, item in enumerate(patch):
        if not isinstance(item, dict) or not isinstance(item.get(key), str | int):
            raise TemplateError(f"{path}[{index}]: needs a {key}")
        if _deletes(item):
            items.pop(item[key], None)
        else:
            under = {} if field in _REPLACED_WHOLE else items.get(item[key], {})
            items[item[key]] = strategic_merge(under, item, f"{path}[{index}]")
    return list(items.values())


def _deletes(value: object) -> bool:
    return isinstance(value, dict) and value.get("$patch") == "delete"

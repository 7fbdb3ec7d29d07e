"""Which edits replace which pods.

Only what the user set is hashed, and only where it differs from its default. So neither a new
field, nor a new chart default, nor spelling out a default replaces a pod.
"""

from pdserve_operator.api import Spec
from pdserve_operator.api.names import PodRole
from pdserve_operator.objects import digest


def revision(spec: Spec) -> str:
    """Covers what prefill and decode must agree on: the KV bytes and the protocol."""
    # The device decides the compute type. A rule makes prefill's the same as decode's.
    derived: dict[str, object] = {"device": spec.decode.device}
    if spec.decode.gpus > 1:  # each rank holds a share of the KV heads
        derived["ranks"] = spec.decode.gpus
    if spec.transport != spec.abilities.transports[0]:
        derived["transfer.backend"] = spec.transport
    return digest(
        _set_by_user(
            spec,
            "engine",
            "image",
            "model.name",
            "model.revision",
            "model.servedName",
            "model.maxLength",
            "model.quantization",
            "model.volume",
            "cache.dtype",
            "cache.blockSize",
            "speculative",
            "rollout.restartedAt",
        )
        | derived
    )


def template_hash(spec: Spec, role: PodRole) -> str:
    """Covers the revision, and whatever else shapes the pods of one role."""
    paths = [f"{role}.resources", f"{role}.podTemplate", "drainTimeoutSeconds"]
    if role == "router":
        paths += ["router.minHandoffChars"]
    else:
        paths += [f"{role}.gpus", f"{role}.maxSequences", f"{role}.args"]
        paths += ["model.tokenSecret", "cache.size", "startupTimeoutSeconds"]
    return digest(_set_by_user(spec, *paths) | {"revision": revision(spec), "role": role})


def _set_by_user(spec: Spec, *paths: str) -> dict[str, object]:
    changed = spec.model_dump(mode="json", exclude_defaults=True)
    found = {}
    for path in paths:
        parent, _, field = path.rpartition(".")
        holder = changed.get(parent, {}) if parent else changed
        if field in holder:
            found[path] = holder[field]
    return found

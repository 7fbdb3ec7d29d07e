"""Which edits replace which pods.

Only what the user set is hashed, and only where it differs from its default. So neither a new
field, nor a new chart default, nor spelling out a default replaces a pod.
"""

from pdserve_operator.api import Spec
from pdserve_operator.api.names import POD_ROLES, PodRole
from pdserve_operator.objects import digest

_AGREED = (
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
_AGREED_BY_EFFECT = ("prefill.gpus", "decode.gpus", "transfer.backend")  # `derived`, below


def replaced_by(path: str) -> list[PodRole]:
    """The roles whose pods an edit to this field of the spec replaces."""
    return [
        role
        for role in POD_ROLES
        if any(
            f"{path}.".startswith(f"{hashed}.")
            for hashed in (*_AGREED, *_AGREED_BY_EFFECT, *_shaping(role))
        )
    ]


def revision(spec: Spec) -> str:
    """Covers what prefill and decode must agree on: the KV bytes and the protocol."""
    # The device decides the compute type. A rule makes prefill's the same as decode's.
    derived: dict[str, object] = {"device": spec.decode.device}
    if spec.decode.gpus > 1:  # each rank holds a share of the KV heads
        derived["ranks"] = spec.decode.gpus
    if spec.transport != spec.abilities.transports[0]:
        derived["transfer.backend"] = spec.transport
    return digest(_set_by_user(spec, *_AGREED) | derived)


def template_hash(spec: Spec, role: PodRole) -> str:
    """Covers the revision, and whatever else shapes the pods of one role."""
    return digest(_set_by_user(spec, *_shaping(role)) | {"revision": revision(spec), "role": role})


def _shaping(role: PodRole) -> list[str]:
    paths = [f"{role}.resources", f"{role}.podTemplate", "drainTimeoutSeconds"]
    if role == "router":
        return [*paths, "router.minHandoffChars", "router.apiKeySecret"]
    paths += [f"{role}.gpus", f"{role}.maxSequences", f"{role}.args"]
    return [*paths, "model.tokenSecret", "cache.size", "startupTimeoutSeconds"]


def _set_by_user(spec: Spec, *paths: str) -> dict[str, object]:
    changed = spec.model_dump(mode="json", exclude_defaults=True)
    found = {}
    for path in paths:
        parent, _, field = path.rpartition(".")
        holder = changed.get(parent, {}) if parent else changed
        if field in holder:
            found[path] = holder[field]
    return found

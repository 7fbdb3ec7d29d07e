"""A revision keeps the images and chart defaults that it started with.

Otherwise an edit to one role, after a chart upgrade, would pair a new runtime with an old one.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from pydantic import ValidationError
from pydantic.alias_generators import to_camel

from pdserve_operator.api import Defaults, PDDeployment
from pdserve_operator.api.names import DEFAULTS_ANNOTATION, POD_ROLES, REVISION_LABEL
from pdserve_operator.objects import Object, created_at
from pdserve_operator.render.hashes import revision
from pdserve_operator.render.replica_sets import replica_set


def pinned_defaults(deployment: PDDeployment, live: Iterable[Object], chart: Defaults) -> Defaults:
    """What the current revision's live ReplicaSets record, or the chart's for a new revision."""
    wanted = revision(deployment.spec)
    records = Counter(
        metadata.get("annotations", {}).get(DEFAULTS_ANNOTATION, "")
        for metadata in (found["metadata"] for found in sorted(live, key=created_at))
        if metadata["labels"].get(REVISION_LABEL) == wanted
    )
    for recorded, _ in records.most_common():  # an edited record is outvoted by its siblings
        with suppress(ValidationError):
            return Defaults.model_validate_json(recorded)
    return chart


def pending_defaults(deployment: PDDeployment, pinned: Defaults, chart: Defaults) -> list[str]:
    """The chart's newer defaults that would change one of this deployment's pods."""

    def templates(defaults: Defaults) -> list[Object]:
        return [replica_set(deployment, role, defaults)["spec"]["template"] for role in POD_ROLES]

    return [
        to_camel(field)
        for field, value in chart
        if value != getattr(pinned, field)
        and templates(pinned.model_copy(update={field: value})) != templates(pinned)
    ]

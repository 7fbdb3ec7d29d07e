"""A revision's pin: the Hub commits and the fingerprint that all of its pods must have."""

from collections.abc import Iterable

from pydantic import BaseModel

from pdserve_runtime.contract import Commits


class Pin(BaseModel, frozen=True):
    commits: Commits | None = None  # those of the first pod that looked them up
    fingerprint: str | None = None  # that of the first decode pod that could serve
    identity: dict[str, str] | None = None  # the fingerprint's inputs, to name what has changed


def first_known(pins: Iterable[Pin]) -> Pin:
    """Takes each part from the first pin that has it, so that a part never changes once set."""
    pins = list(pins)
    commits = next((pin.commits for pin in pins if pin.commits), None)
    weights = next((pin for pin in pins if pin.fingerprint), Pin())
    return weights.model_copy(update={"commits": commits})

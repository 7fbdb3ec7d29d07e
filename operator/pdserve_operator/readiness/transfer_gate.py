"""What the transfer-verified gate should say, and which pods should try a canary. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from pdserve_operator.api.names import (
    CACHE_NOT_READY,
    FINGERPRINT_MISMATCH,
    NO_PEER,
    NOT_CHECKED,
    REVISION_LABEL,
    ROLE_LABEL,
    TRANSFER_GATE,
    WHY,
)
from pdserve_operator.fleet.diagnosis import Finding
from pdserve_operator.fleet.sets import is_ready, is_recovering
from pdserve_operator.objects import Object, name_of, uid_of
from pdserve_operator.readiness.gate import (
    Gate,
    LastStatus,
    current_gate,
    open_gate,
    running_instance,
    wanted_gate,
)
from pdserve_runtime.contract import Abilities, CacheStatus, Commits, PodStatus

_VERIFIED = "Verified"
_SHOWN_DIFFERENCES = 3

CacheId = tuple[str, str]  # a pod's uid, and the incarnation of its cache
# The failure of each pair's last canary, or None if it passed. One that passed and proved nothing
# has a Finding with the reason NOT_CHECKED.
Outcomes = Mapping[frozenset[CacheId], Finding | None]


@dataclass(frozen=True)
class FollowedPod:
    """A model pod, and what it last said of itself."""

    pod: Object
    report: LastStatus

    @property
    def role(self) -> str:
        return str(self.pod["metadata"]["labels"].get(ROLE_LABEL))

    @property
    def revision(self) -> str:
        return str(self.pod["metadata"]["labels"].get(REVISION_LABEL))

    @property
    def commits(self) -> Commits | None:
        return self.report.commits if isinstance(self.report, PodStatus) else None

    @property
    def title(self) -> str:
        return f"{self.role} pod {name_of(self.pod)}"

    @property
    def cache(self) -> CacheStatus | None:
        report = self.report
        return report.cache if isinstance(report, PodStatus) and not report.cause else None

    @property
    def abilities(self) -> Abilities:
        assert isinstance(self.report, PodStatus)
        return self.report.abilities

    @property
    def cache_id(self) -> CacheId:
        return uid_of(self.pod), self.cache.incarnation if self.cache else ""

    def pairs_with(self, other: "FollowedPod") -> bool:
        return self.revision == other.revision and self.role != other.role

    def holds(self, reason: str) -> bool:
        """Whether the pod's gate is open for that reason, and for its present cache."""
        gate = current_gate(self.pod, TRANSFER_GATE)
        return bool(self.cache and gate) and gate == self.opened(reason)

    def opened(self, reason: str, note: str = "") -> Gate:
        assert self.cache is not None
        return open_gate(self.pod, self.cache.incarnation, reason, TRANSFER_GATE, note)


def pair_of(first: FollowedPod, second: FollowedPod) -> frozenset[CacheId]:
    return frozenset((first.cache_id, second.cache_id))


def is_pass(outcome: Finding | None) -> bool:
    return outcome is None or outcome.reason == NOT_CHECKED


def has_passed(followed: FollowedPod, outcomes: Outcomes) -> bool:
    return _passed_gate(followed, outcomes) is not None


def _passed_gate(followed: FollowedPod, outcomes: Outcomes) -> Gate | None:
    """The gate of a pod that has passed with a peer. A proof counts for more than a mere pass."""
    if followed.cache is None:
        return None
    own = [outcome for pair, outcome in outcomes.items() if followed.cache_id in pair]
    best = _VERIFIED if followed.abilities.moves_canary else NOT_CHECKED
    if followed.holds(best) or None in own:
        return followed.opened(best)
    if unchecked := next((outcome for outcome in own if outcome and is_pass(outcome)), None):
        return followed.opened(NOT_CHECKED, WHY + unchecked.message)
    return followed.opened(NOT_CHECKED) if followed.holds(NOT_CHECKED) else None


def wanted_transfer_gate(
    followed: FollowedPod, group: Sequence[FollowedPod], outcomes: Outcomes, now: datetime
) -> Gate | None:
    if followed.cache is None:
        if isinstance(followed.report, PodStatus):
            return Gate(False, CACHE_NOT_READY, "its cache is not ready")
        return wanted_gate(followed.pod, followed.report, TRANSFER_GATE)
    if passed := _passed_gate(followed, outcomes):
        return passed

    peers = [other for other in group if followed.pairs_with(other) and _may_have_cache(other)]
    if not peers:
        if not followed.abilities.decodes_alone:
            return Gate(False, NO_PEER, "waiting for a pod of the other role and the same revision")
        if followed.role == "decode":
            return followed.opened(NO_PEER)
        return Gate(False, NO_PEER, "waiting for a decode pod of its revision to move a canary to")
    failures = [outcomes.get(pair_of(followed, peer)) for peer in peers]
    serving = followed.holds(NO_PEER) and (
        is_ready(followed.pod) or is_recovering(followed.pod, now)
    )
    # A pod that serves alone stays open when a canary fails, or one broken prefill pod would stop
    # all traffic. If the peer has passed with another pod, the fault is this pod's, and it closes.
    if serving and not (all(failures) and any(has_passed(peer, outcomes) for peer in peers)):
        return followed.opened(NO_PEER)
    if failures[0] and all(failures):
        return Gate(False, *failures[0])
    doing = "moving a canary" if followed.abilities.moves_canary else "comparing fingerprints"
    return Gate(False, "Verifying", f"{doing} with {peers[0].title}")


def _may_have_cache(followed: FollowedPod) -> bool:
    """A pod that has not answered yet, as after the operator's start, is judged by its gate."""
    if isinstance(followed.report, PodStatus):
        return followed.cache is not None
    gate = wanted_gate(followed.pod, followed.report)
    return bool(running_instance(followed.pod) and gate and gate.ready)


def mismatch(prefill: FollowedPod, decode: FollowedPod) -> Finding | None:
    assert prefill.cache and decode.cache
    if prefill.cache.fingerprint == decode.cache.fingerprint:
        return None
    named = differences(prefill.cache.identity, decode.cache.identity)
    return Finding(FINGERPRINT_MISMATCH, f"{prefill.title} and {decode.title} differ in {named}")


def differences(ours: dict[str, str], theirs: dict[str, str]) -> str:
    found = [
        f"{name} ({ours.get(name, 'unset')[:16]} against {theirs.get(name, 'unset')[:16]})"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    return ", ".join(found[:_SHOWN_DIFFERENCES]) or "their fingerprints"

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
)
from pdserve_operator.fleet.diagnosis import Finding
from pdserve_operator.fleet.sets import is_ready, is_recovering
from pdserve_operator.objects import Object, name_of, uid_of
from pdserve_operator.readiness.gate import (
    Gate,
    Report,
    current_gate,
    running_instance,
    wanted_gate,
)
from pdserve_runtime.contract import ENGINES, Abilities, CacheStatus, PodStatus

_VERIFIED = "Verified"
_SHOWN_DIFFERENCES = 3

Life = tuple[str, str]  # a pod's uid and one incarnation of its cache
Outcomes = Mapping[frozenset[Life], Finding | None]  # of each pair's last canary; None: it passed


@dataclass(frozen=True)
class Member:
    """A model pod, and what it last said of itself."""

    pod: Object
    report: Report

    @property
    def role(self) -> str:
        return str(self.pod["metadata"]["labels"].get(ROLE_LABEL))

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
        return ENGINES[self.report.engine]

    @property
    def passed(self) -> str:
        """The reason with which its gate opens once it has been tried with a peer."""
        return _VERIFIED if self.abilities.moves_canary else NOT_CHECKED

    @property
    def life(self) -> Life:
        return uid_of(self.pod), self.cache.incarnation if self.cache else ""

    def pairs_with(self, other: "Member") -> bool:
        ours, theirs = (m.pod["metadata"]["labels"].get(REVISION_LABEL) for m in (self, other))
        return ours == theirs and self.role != other.role

    def holds(self, reason: str) -> bool:
        """Its gate is open for that reason, and for this very incarnation."""
        gate = current_gate(self.pod, TRANSFER_GATE)
        return bool(self.cache and gate) and gate == self.opened(reason)

    def opened(self, reason: str) -> Gate:
        cache_gate = wanted_gate(self.pod, self.report)
        assert cache_gate is not None
        return cache_gate._replace(reason=reason)


def pair_of(first: Member, second: Member) -> frozenset[Life]:
    return frozenset((first.life, second.life))


def has_passed(member: Member, outcomes: Outcomes) -> bool:
    return (member.cache is not None and member.holds(member.passed)) or any(
        member.life in pair and failure is None for pair, failure in outcomes.items()
    )


def wanted_transfer_gate(
    member: Member, members: Sequence[Member], outcomes: Outcomes, now: datetime
) -> Gate | None:
    if member.cache is None:
        if isinstance(member.report, PodStatus):
            return Gate(False, CACHE_NOT_READY, "its cache is not ready")
        return wanted_gate(member.pod, member.report, TRANSFER_GATE)
    if has_passed(member, outcomes):
        return member.opened(member.passed)

    peers = [other for other in members if member.pairs_with(other) and _may_have_cache(other)]
    if not peers:
        if not member.abilities.decodes_alone:
            return Gate(False, NO_PEER, "waiting for a pod of the other role and the same revision")
        if member.role == "decode":
            return member.opened(NO_PEER)
        return Gate(False, NO_PEER, "waiting for a decode pod of its revision to move a canary to")
    failures = [outcomes.get(pair_of(member, peer)) for peer in peers]
    serving = member.holds(NO_PEER) and (is_ready(member.pod) or is_recovering(member.pod, now))
    # A broken newcomer must not stop a pod that serves alone. One that works elsewhere may.
    if serving and not (all(failures) and any(has_passed(peer, outcomes) for peer in peers)):
        return member.opened(NO_PEER)
    if failures[0] and all(failures):
        return Gate(False, *failures[0])
    doing = "moving a canary" if member.abilities.moves_canary else "comparing fingerprints"
    return Gate(False, "Verifying", f"{doing} with {peers[0].title}")


def _may_have_cache(member: Member) -> bool:
    """A pod that has yet to answer, as after the operator's start, is not thereby absent."""
    if isinstance(member.report, PodStatus):
        return member.cache is not None
    gate = wanted_gate(member.pod, member.report)
    return bool(running_instance(member.pod) and gate and gate.ready)


def mismatch(prefill: Member, decode: Member) -> Finding | None:
    assert prefill.cache and decode.cache
    if prefill.cache.fingerprint == decode.cache.fingerprint:
        return None
    ours, theirs = prefill.cache.identity, decode.cache.identity
    differences = [
        f"{name} ({ours.get(name, 'unset')[:16]} against {theirs.get(name, 'unset')[:16]})"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    named = ", ".join(differences[:_SHOWN_DIFFERENCES]) or "their fingerprints"
    return Finding(FINGERPRINT_MISMATCH, f"{prefill.title} and {decode.title} differ in {named}")

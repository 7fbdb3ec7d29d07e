"""The pods of one revision run one set of bytes, whenever they start."""

import json
from datetime import UTC, datetime

from pdserve_operator.api import Defaults
from pdserve_operator.api.names import COMMITS_ANNOTATION
from pdserve_operator.fleet.pins import Pin
from pdserve_operator.fleet.sets import PodSet
from pdserve_operator.objects import annotation_of, name_of
from pdserve_operator.readiness.gate import Unreachable
from pdserve_operator.readiness.pinning import choose_pins, objection
from pdserve_operator.readiness.transfer_gate import FollowedPod
from pdserve_operator.rollout.intent import View, intent_of
from pdserve_operator.status.conditions import build_status
from pdserve_runtime.contract import Commits
from tests.unit.operator.builders import manifest
from tests.unit.operator.readiness.test_transfer_gate import member

OLD, NEW = Commits(model="a" * 40), Commits(model="b" * 40)


def pod(name, weights=None, *, role="decode", commits=None, phase="Ready", ready=False):
    cache = {"fingerprint": weights, "identity": {"weights": weights}} if weights else {}
    found = member(role, name, incarnation=weights, ready=ready, **cache)
    told = found.report.model_copy(update={"commits": commits, "phase": phase})
    return FollowedPod(found.pod, told)


def pins(*pods, known=None, closed=()):
    opening = {name_of(one.pod): name_of(one.pod) not in closed for one in pods}
    return choose_pins(known or Pin(), pods, opening)


def test_the_first_commit_that_a_pod_tells_holds_for_good():
    first = pins(pod("p", role="prefill", commits=OLD, phase="Starting")).settled
    later = pod("d", "new", commits=NEW)
    assert first == pins(later, known=first).settled == Pin(commits=OLD)
    assert (
        "the commit of the model (bbbbbbbbbbbbbbbb against aaaa" in objection(later, first).message
    )


def test_a_new_pair_with_other_weights_is_refused_with_the_way_out():
    pin = pins(pod("d", "old")).settled
    pair = pod("p", "new", role="prefill"), pod("d2", "new")
    assert pins(*pair, known=pin) == (pin, pin)
    for one in pair:
        gate = objection(one, pin)
        assert gate[:2] == (False, "FingerprintMismatch")
        assert "weights (new against old)" in gate.message and "restartedAt" in gate.message
    assert objection(pod("d3", "old"), pin) is None


def test_only_a_decode_pod_that_may_serve_sets_the_fingerprint():
    assert pins(pod("p", "1", role="prefill"), pod("d", "2"), closed={"d"}) == (Pin(), Pin())


def test_weights_that_have_not_loaded_yet_keep_others_out_but_are_not_recorded():
    settled, in_force = pins(pod("1", "a", phase="Starting"), pod("2", "b", phase="Starting"))
    assert (settled, in_force.fingerprint) == (Pin(), "a")


def test_with_no_record_a_pod_that_serves_wins_even_if_it_answers_late():
    serving, newcomer = pod("z", "old", ready=True), pod("a", "new")
    for silence in (None, Unreachable("timed out")):
        assert pins(newcomer, FollowedPod(serving.pod, silence)).settled == Pin()
    assert pins(newcomer, serving).settled.fingerprint == "old"


def intent(live=(), learnt=None, status=None, **spec):
    parent = manifest(**spec) | {"status": status or {}}
    view = View(parent, [], [PodSet(found, []) for found in live], learnt or {})
    return intent_of(view, Defaults(), datetime.now(UTC))


def given(wanted):
    """The commits that the prefill, decode and router sets give their pods."""
    texts = (annotation_of(s["spec"]["template"], COMMITS_ANNOTATION) for s in wanted.replica_sets)
    return [text and json.loads(text) for text in texts]


def test_a_pin_is_recorded_and_passes_to_later_sets_of_its_revision_alone():
    first = intent()
    revision, old = first.target.revision, {"model": OLD.model}
    told = intent(first.replica_sets, {revision: Pin(commits=OLD, fingerprint="f")})
    assert (given(first), given(told)) == (["", "", ""], [old, old, ""])
    assert told.target.set_names == first.target.set_names

    live = told.replica_sets
    assert intent(live).replica_sets == live, "a new operator reads the pin from the sets"
    assert intent(live, {revision: Pin(commits=NEW, fingerprint="g")}).replica_sets == live
    edited = intent(live, decode={"maxSequences": 4})
    assert (given(edited), edited.target.commits) == ([old, old, ""], OLD)
    rolled = intent(live, {revision: Pin(commits=OLD)}, rollout={"restartedAt": "now"})
    assert (given(rolled), rolled.target.commits) == (["", "", ""], None)


def test_the_status_shows_all_commits_and_keeps_them_when_the_sets_are_deleted():
    spec = {"speculative": {"method": "mtp", "model": "org/draft"}}
    both = Commits(model=OLD.model, draft=NEW.model, adapters={"sql": "c" * 40})
    target = intent(learnt={intent(**spec).target.revision: Pin(commits=both)}, **spec).target
    parent = {"metadata": {"name": "chat", "generation": 1}}
    status = build_status(parent=parent, target=target, sets=[], now="now").model_dump()
    assert (status["commit"], status["draftCommit"]) == (both.model, both.draft)
    assert status["adapterCommits"] == both.adapters
    assert given(intent(status=status, **spec)) == [both.model_dump(), both.model_dump(), ""]
    assert given(intent(status=status, rollout={"restartedAt": "now"}, **spec)) == ["", "", ""]

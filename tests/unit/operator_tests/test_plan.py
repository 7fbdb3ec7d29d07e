from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from pdserve_operator.api.names import MODEL_ROLES, POD_ROLES
from pdserve_operator.plan import SetState, plan


class World:
    """ReplicaSets whose pods turn Ready one at a time, unless their revision is "bad"."""

    def __init__(self, revision, prefill, decode):
        self.sets = {}
        self.edit(revision, prefill, decode)
        self.settle()

    def edit(self, revision, prefill, decode):
        self.revision = revision
        self.wanted = {"prefill": prefill, "decode": decode, "router": 1}
        for role in POD_ROLES:
            name = f"{role}-{revision}"
            self.sets.setdefault(name, SetState(name=name, role=role, revision=revision))

    def change(self, name, **fields):
        self.sets[name] = replace(self.sets[name], **fields)

    def step(self):
        before = {role: self.ready(role) for role in POD_ROLES}
        current = {s.role: s for s in self.sets.values() if s.revision == self.revision}
        old = [s for s in self.sets.values() if s.revision != self.revision]
        for name, replicas in plan(wanted=self.wanted, current=current, old=old).items():
            self.change(name, replicas=replicas, ready=min(replicas, self.sets[name].ready))
        for role in POD_ROLES if self.wanted["decode"] else MODEL_ROLES:
            assert self.ready(role) >= min(before[role], self.wanted[role]), role

    def start_one_pod(self, choice=0):
        late = [s for s in self.sets.values() if s.ready < s.replicas and s.revision != "bad"]
        if late:
            chosen = late[choice % len(late)]
            self.change(chosen.name, ready=chosen.ready + 1)
        return bool(late)

    def settle(self):
        for _ in range(200):
            self.step()
            if not self.start_one_pod():
                return
        raise AssertionError(f"no end: {self.sets}")

    def ready(self, role):
        return sum(s.ready for s in self.sets.values() if s.role == role)

    def replicas(self):
        return {name: s.replicas for name, s in self.sets.items() if s.replicas}


counts = st.integers(0, 4)
actions = st.one_of(
    st.tuples(st.just("edit"), st.sampled_from(["a", "b", "bad"]), counts, counts),
    st.tuples(st.sampled_from(["start", "kill"]), st.integers(0, 11)),
)


@settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(st.lists(actions, max_size=40), st.sampled_from(["a", "b", "c"]), counts, counts)
def test_any_history_keeps_capacity_and_ends_at_the_last_spec(history, last, prefill, decode):
    world = World("a", 2, 2)
    for action, *arguments in history:
        if action == "edit":
            world.edit(*arguments)
        elif action == "start":
            world.start_one_pod(*arguments)
        else:
            victim = list(world.sets.values())[arguments[0] % len(world.sets)]
            world.change(victim.name, ready=max(victim.ready - 1, 0))
        world.step()
    world.edit(last, prefill, decode)
    world.settle()
    assert world.replicas() == {f"{role}-{last}": n for role, n in world.wanted.items() if n}


def test_a_bad_revision_takes_nothing_down_and_gets_no_router():
    world = World("a", 1, 2)
    world.edit("bad", 1, 2)
    world.change("decode-a", ready=1)  # a restart meanwhile must not cost the pod its place
    world.settle()
    old = {"prefill-a": 1, "decode-a": 2, "router-a": 1}
    assert world.replicas() == old | {"prefill-bad": 1, "decode-bad": 2}
    world.edit("a", 1, 2)
    world.step()
    assert world.replicas() == old


def test_old_pods_stay_until_the_new_ones_can_pair():
    world = World("a", 1, 2)
    world.edit("b", 1, 2)
    world.step()
    world.change("decode-b", ready=1)
    world.step()
    assert world.replicas()["decode-a"] == 2
    world.change("prefill-b", ready=1)
    world.step()
    assert world.replicas()["decode-a"] == 1
    assert "prefill-a" not in world.replicas()


def test_one_spare_gpu_is_enough_to_go_on():
    world = World("a", 1, 1)
    world.edit("b", 1, 1)
    world.step()
    world.change("decode-b", ready=1)
    world.change("prefill-b", needs_room=True)
    world.step()
    assert "decode-a" not in world.replicas()
    assert world.replicas()["prefill-a"] == 1


def test_pods_that_never_started_give_up_their_gpus_to_the_fix():
    world = World("bad", 1, 1)
    world.edit("a", 1, 1)
    world.step()
    world.change("decode-a", needs_room=True)
    world.step()
    assert not {"prefill-bad", "decode-bad"} & world.replicas().keys()


def test_an_edit_with_no_room_spares_an_old_pod_that_is_restarting_its_engine():
    world = World("a", 1, 1)
    world.edit("bad", 1, 1)
    world.step()
    world.change("decode-bad", needs_room=True)
    world.change("decode-a", ready=0, recovering=1)
    world.change("router-a", ready=0)
    world.step()
    assert {"prefill-a", "decode-a", "router-a"} <= world.replicas().keys()

"""One run: after each fault the deployment must be whole again, with every block free."""

import random
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field

from tests.cluster.chaos.arena import Arena, node_agent
from tests.cluster.chaos.clients import Clients
from tests.cluster.chaos.faults import QUICK, SLOW

_ANSWERS_AFTER_A_FAULT = 10
_USAGE_SAMPLES = 10


@dataclass
class Result:
    outcomes: Counter
    recovery_seconds: defaultdict = field(default_factory=lambda: defaultdict(list))
    freeing_seconds: list = field(default_factory=list)  # from the end of the last request
    usage: list = field(default_factory=list)
    recoveries: dict = field(default_factory=dict)  # the witness router's counters


def deck(count, seed):
    """Each slow fault once and each quick one four times, shuffled, again and again."""
    rng, names = random.Random(seed), []
    while len(names) < count:
        names += rng.sample(cards := [*SLOW, *[*QUICK] * 4], len(cards))
    return names[:count]


def run(space, models, names, seed):
    """Fails at the first answer that is wrong, hung, or failed though its router lived."""
    rng = random.Random(seed)
    with node_agent(space.cluster):
        arena = Arena(space, models)
        router = arena.witnesses["router"]
        urls = f"http://{router['status']['podIP']}:8000", space.url()
        with closing(Clients(models, seed, *urls)) as clients:
            result = Result(clients.outcomes)
            clients.wait_for_more(_ANSWERS_AFTER_A_FAULT)
            for number, name in enumerate(names, 1):
                fault = (SLOW | QUICK)[name](arena, clients, rng)
                next(fault)
                began = time.monotonic()
                next(fault, None)
                arena.wait_whole()
                result.recovery_seconds[name].append(seconds := time.monotonic() - began)
                clients.router_faults += clients.router_faults % 2
                clients.wait_for_more(_ANSWERS_AFTER_A_FAULT)
                with clients.paused():
                    began = time.monotonic()
                    arena.wait_blocks_free()
                    result.freeing_seconds.append(time.monotonic() - began)
                    if number % max(1, len(names) // _USAGE_SAMPLES) == 0:
                        result.usage.append(arena.usage())
                print(f"{number}/{len(names)} {name}: whole after {seconds:.1f} s", flush=True)
                assert not clients.problems, (name, clients.problems)
        result.recoveries = space.router_status(router)["counters"]
    return result

"""A real cache owner or engine, with the test in the supervisor's place."""

import itertools
import os
import select
import socket
import sys
import time

import numpy as np

from pdserve_runtime.builtin.engine.messages import FromEngine, Sampling, StepReport, Submit, Warm
from pdserve_runtime.builtin.launch import LAUNCH_ENV, Crash, Fatal, Launch, Stage
from pdserve_runtime.builtin.options import Options
from pdserve_runtime.cache.attach import attach
from pdserve_runtime.cache.messages import GrantLease, Manifest, StartPull
from pdserve_runtime.process.channel import Channel
from tests.support import forks
from tests.support.pods import pod_config

DIGEST = b"a prompt"


def make_launch(model, socket_path, *, options=None, **fields):
    config = pod_config(model, **fields)
    mtp = config.speculative and config.speculative.method == "mtp"
    return Launch(
        config=config,
        options=Options(**options or {}),
        model_folder=model,
        mtp_folder=(config.speculative.model or model) if mtp else None,
        attach_socket=socket_path,
    )


class Inbox:
    def __init__(self, channel):
        self.channel = channel
        self._unread = []

    def expect(self, kind, timeout=120):
        """Returns the next message of that class. Earlier ones of other classes are dropped."""
        deadline = time.monotonic() + timeout
        while True:
            while self._unread:
                message = self._unread.pop(0)
                if isinstance(message, kind):
                    return message
                assert not isinstance(message, Fatal | Crash), message
            if not select.select([self.channel], [], [], max(0, deadline - time.monotonic()))[0]:
                raise TimeoutError(f"waited {timeout} s for {kind.__name__}")
            self._unread += self.channel.drain()


class Child(Inbox):
    def __init__(self, name, incoming, launch, env=None):
        self.launch = launch
        ours, theirs = socket.socketpair()
        # The child's argument is the number of its channel, which is its standard input here.
        command = [sys.executable, "-m", f"pdserve_runtime.builtin.{name}", "0"]
        env = os.environ | {LAUNCH_ENV: launch.model_dump_json()} | (env or {})
        with theirs:
            self.process = forks.start(command, env, stdin=theirs)
        super().__init__(Channel(ours, incoming | Fatal | Crash))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.channel.close()

    def reach(self, stage):
        while self.expect(Stage).name != stage:
            pass


class Owner(Child):
    def __init__(self, launch, env=None):
        super().__init__("owner", Stage | Manifest, launch, env)


class Engine(Child):
    def __init__(self, launch, env=None):
        super().__init__("engine", FromEngine, launch, env)
        self._ids = itertools.count()
        self.counted = {}

    def warm(self):
        self.expect(Warm)
        return self

    def next_report(self):
        """Waits for a report, keeps it as `report`, and adds its counts to `counted`."""
        self.report = self.expect(StepReport)
        for name, count in self.report.counted.items():
            self.counted[name] = self.counted.get(name, 0) + count
        return self.report

    def lease(self, prompt):
        """Prefills the prompt, and returns the ticket for its KV."""
        return self.run([prompt], wants_lease=True)[0][-1].ticket

    def run(self, prompts, *, wants_lease=False, ticket=None, **sampling):
        """Submits the prompts together, and returns the outputs of each."""
        rules = Sampling(**{"max_tokens": 24} | sampling)
        outputs = {next(self._ids): [] for _ in prompts}
        for request_id, prompt in zip(outputs, prompts, strict=True):
            self.channel.send(Submit(request_id, prompt, rules, wants_lease, ticket))
        self.counted = {}
        while not all(own and (own[-1].finish or own[-1].error) for own in outputs.values()):
            for output in self.next_report().outputs:
                outputs[output.id].append(output)
        return list(outputs.values())

    def tokens(self, prompts, **sampling):
        return [token_ids(outputs) for outputs in self.run(prompts, **sampling)]


def token_ids(outputs):
    return [token.id for output in outputs for token in output.tokens]


class Consumer(Inbox):
    """The test, attached to a cache. With `allocates`, it leases and pulls as an engine would."""

    def __init__(self, socket_path, *, allocates=False):
        self.cache = attach(socket_path, 60, allocates=allocates)
        self._attached = True
        self.layout = self.cache.manifest.layout
        self._ids = itertools.count()
        super().__init__(self.cache.owner)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.detach()

    def detach(self):
        if self._attached:
            self._attached = False
            self.cache.close()

    def read(self, blocks=None):
        blocks = np.arange(self.layout.blocks) if blocks is None else np.array(blocks)
        pieces = {}
        for tensor in self.layout.tensors:
            pieces[tensor.name] = np.empty((len(blocks), tensor.piece_bytes), np.uint8)
            self.cache.arena.read(tensor, blocks, pieces[tensor.name])
        return pieces

    def fill(self, seed):
        """Overwrites every block with random bytes, some of which read as NaN."""
        rng = np.random.default_rng(seed)
        for tensor in self.layout.tensors:
            junk = rng.integers(0, 256, (self.layout.blocks, tensor.piece_bytes), np.uint8)
            self.cache.arena.write(tensor, np.arange(self.layout.blocks), junk)
        self.cache.arena.synchronize()

    def grant(self, blocks, digest=DIGEST):
        self.channel.send(GrantLease(next(self._ids), blocks, digest))

    def start_pull(self, ticket, blocks, *, skip=0, digest=DIGEST):
        pull_id = next(self._ids)
        self.channel.send(StartPull(pull_id, ticket, digest, skip, blocks))
        return pull_id


def same_bytes(first, second):
    assert first.keys() == second.keys()
    return all(np.array_equal(first[name], second[name]) for name in first)


def start_engine(keep, model, path, **fields):
    launch = make_launch(model, path, **fields)
    keep(Owner(launch))
    return keep(Engine(launch))

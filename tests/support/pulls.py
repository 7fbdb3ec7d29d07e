"""Leases and pulls between real cache owners, with the test as their engines."""

import itertools

import msgspec

from pdserve_runtime.cache.messages import LeaseGranted, PullEnded
from tests.support.children import Consumer, Owner, make_launch
from tests.support.ucx import faulty_link

MANY = list(range(1500))  # these blocks take more messages than a zmq pull keeps in flight
LARGE = {"size_bytes": 16 << 20}


class Sides:
    """Makes the two sides of a pull: each is an owner, with the test attached as its engine."""

    def __init__(self, model, backend, new_socket, keep):
        self._model, self._new_socket, self._keep = model, new_socket, keep
        self._defaults = {"cache": LARGE, "transfer_backend": backend}
        self._seeds = itertools.count()

    def __call__(self, model=None, env=None, **fields):
        """Starts an owner, and attaches to it with junk in every block."""
        launch = make_launch(model or self._model, self._new_socket(), **self._defaults | fields)
        owner = self._keep(Owner(launch, env))
        consumer = self._keep(Consumer(launch.attach_socket, allocates=True))
        consumer.owner = owner
        consumer.fill(next(self._seeds))
        return consumer


def lease(source, blocks):
    source.grant(blocks)
    return source.expect(LeaseGranted).ticket


def pull(target, ticket, blocks, **options):
    target.start_pull(ticket, blocks, **options)
    return target.expect(PullEnded).error


def link_to(source, ticket, **faults):
    backend = source.owner.launch.config.transfer_backend
    return faulty_link(backend, source.owner.process.pid, ticket.port, **faults)


def through(link, ticket):
    return msgspec.structs.replace(ticket, port=link.port)

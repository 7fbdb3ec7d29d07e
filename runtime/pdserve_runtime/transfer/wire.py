"""The messages between two cache owners. Each request names its lease and gets one reply."""

from collections.abc import Iterator
from typing import Annotated

import msgspec

from pdserve_runtime.cache.arena import Bytes
from pdserve_runtime.cache.layout import CacheTensor, Layout
from pdserve_runtime.channel import Message

# Large enough to hide the cost of a message, small enough to stay in cache between its copies.
MESSAGE_BYTES = 1024 << 10
MAX_HEADER_BYTES = 4096

Index = Annotated[int, msgspec.Meta(ge=0)]


class Ticket(msgspec.Struct, frozen=True):
    """All that a peer needs to pull a lease."""

    host: str
    port: int
    incarnation: str
    lease: str


class Span(msgspec.Struct, frozen=True, array_like=True):
    """The pieces in one message: a range of tensors by a range of the lease's blocks."""

    first_tensor: Index
    end_tensor: Index
    first_block: Index
    end_block: Index

    def nbytes(self, layout: Layout) -> int:
        tensors = layout.tensors[self.first_tensor : self.end_tensor]
        return sum(tensor.piece_bytes for tensor in tensors) * (self.end_block - self.first_block)

    def split(self, layout: Layout, payload: Bytes) -> Iterator[tuple[CacheTensor, Bytes]]:
        """Each tensor with its part of the payload, one row for each block."""
        count = self.end_block - self.first_block
        start = 0
        for tensor in layout.tensors[self.first_tensor : self.end_tensor]:
            end = start + count * tensor.piece_bytes
            yield tensor, payload[start:end].reshape(count, -1)
            start = end


class Open(Message, frozen=True):
    lease: str
    incarnation: str
    fingerprint: str
    prompt_digest: bytes
    blocks: int


class Read(Message, frozen=True):
    lease: str
    span: Span


class Close(Message, frozen=True):
    """Ends the lease. Agreement proves that it held throughout."""

    lease: str


class Agreed(Message, frozen=True):
    pass


class Pieces(Message, frozen=True):
    """The payload follows as a second frame."""

    span: Span
    checksum: int


class Refused(Message, frozen=True):
    reason: str


Request = Open | Read | Close
Reply = Agreed | Pieces | Refused


def largest_message(layout: Layout) -> int:
    return max(MESSAGE_BYTES, *(tensor.piece_bytes for tensor in layout.tensors))


def plan_spans(layout: Layout, first_block: int, end_block: int) -> Iterator[Span]:
    """Covers every piece once: small tensors share a message, and large ones take several."""
    count = end_block - first_block
    sizes = [tensor.piece_bytes for tensor in layout.tensors]
    first = 0
    while count and first < len(sizes):
        end, width = first + 1, sizes[first]
        while end < len(sizes) and (width + sizes[end]) * count <= MESSAGE_BYTES:
            width += sizes[end]
            end += 1
        step = max(1, MESSAGE_BYTES // width)
        for block in range(first_block, end_block, step):
            yield Span(first, end, block, min(block + step, end_block))
        first = end


def endpoint(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"

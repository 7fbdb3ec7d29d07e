"""Typed messages over a unix stream socket, as length-prefixed MessagePack."""

import asyncio
import socket
import struct
from typing import Any, Generic, Self, TypeVar

import msgspec

Incoming = TypeVar("Incoming")

MAX_FRAME_BYTES = 64 << 20
_LENGTH = struct.Struct("<I")


class TaggedMessage(msgspec.Struct, tag=True, frozen=True):
    """A message tagged by its class name, so that a union of messages decodes to the right one."""


class ChannelClosedError(ConnectionError):
    """The process at the other end is gone, or has broken the protocol."""


def frame(message: TaggedMessage) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class FrameReader(Generic[Incoming]):
    def __init__(self, incoming: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(incoming)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        if not data:
            raise ChannelClosedError("end of file")
        self._buffer += data

    def pop(self) -> Incoming | None:
        if len(self._buffer) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(self._buffer)
        if length > MAX_FRAME_BYTES:
            raise ChannelClosedError(f"a frame of {length} bytes is over the limit")
        end = _LENGTH.size + length
        if len(self._buffer) < end:
            return None
        body = self._buffer[_LENGTH.size : end]
        del self._buffer[:end]
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ChannelClosedError(f"unreadable message: {error}") from error


class Channel(Generic[Incoming]):
    """The blocking end of a channel, for a process that reads its sockets between steps."""

    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        sock.setblocking(True)
        self._socket = sock
        self._frames: FrameReader[Incoming] = FrameReader(incoming)

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: TaggedMessage) -> None:
        self._socket.sendall(frame(message))

    def drain(self) -> list[Incoming]:
        """Returns every message that has arrived, without waiting."""
        messages: list[Incoming] = []
        while True:
            try:
                self._frames.feed(self._socket.recv(1 << 16, socket.MSG_DONTWAIT))
            except BlockingIOError:
                return messages
            except ConnectionError:
                if messages:  # deliver these first; the next call raises the error
                    return messages
                raise
            messages.extend(iter(self._frames.pop, None))

    def close(self) -> None:
        self._socket.close()


class AsyncChannel(Generic[Incoming]):
    """The asyncio end of a channel. Sends are buffered, so a busy peer never blocks the loop."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, incoming: Any
    ) -> None:
        self._reader, self._writer = reader, writer
        self._frames: FrameReader[Incoming] = FrameReader(incoming)

    @classmethod
    async def open(cls, sock: socket.socket, incoming: Any) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=sock), incoming)

    def send(self, message: TaggedMessage) -> None:
        self.write(frame(message))

    def write(self, data: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(data)

    async def receive(self) -> Incoming:
        while (message := self._frames.pop()) is None:
            self._frames.feed(await self._reader.read(1 << 16))
        return message

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        """Closes at once. That drops unsent data, and ends a `receive` that is waiting."""
        self._writer.transport.abort()

"""The only way into the cache. Attaching waits for cache-ready, so no consumer can skip that."""

import os
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pdserve_runtime.cache.arena import Arena, Handle
from pdserve_runtime.cache.devices import open_arena
from pdserve_runtime.cache.fingerprint import FORMAT_VERSION
from pdserve_runtime.cache.messages import FromOwner, Hello, Manifest
from pdserve_runtime.errors import FatalError
from pdserve_runtime.process.channel import Channel, FrameReader, frame

_RETRY_SECONDS = 0.01


@dataclass(frozen=True)
class Attachment:
    manifest: Manifest
    arena: Arena
    owner: Channel[FromOwner]  # end of file means that the owner died

    def close(self) -> None:
        self.arena.close()
        self.owner.close()


def attach(path: Path, timeout: float, *, allocates: bool = False) -> Attachment:
    """Maps the cache into this process, once the owner has created every tensor."""
    deadline = time.monotonic() + timeout
    waiting_for = f"the cache owner to listen at {path}"
    with ExitStack() as on_error:
        sock = on_error.enter_context(socket.socket(socket.AF_UNIX))
        try:
            _connect(sock, path, deadline)
            waiting_for = f"the cache owner at {path} to signal cache-ready"
            sock.sendall(frame(Hello(allocates)))
            manifest, fds = _receive_manifest(sock, deadline, on_error)
        except TimeoutError as error:
            raise FatalError("CacheNotReady", f"waited {timeout:g} s for {waiting_for}") from error
        except ConnectionError as error:
            raise FatalError(
                "CacheOwnerDied", f"the cache owner at {path} ended before the cache was ready"
            ) from error
        if manifest.format_version != FORMAT_VERSION:
            raise FatalError(
                "CacheMismatch",
                f"the cache has format {manifest.format_version}, not {FORMAT_VERSION}",
            )
        handle = Handle(tuple(fds), manifest.ipc_handle)
        arena = open_arena(manifest.device, handle, manifest.layout.nbytes)
        on_error.pop_all()
    return Attachment(manifest, arena, Channel(sock, FromOwner))


def _connect(sock: socket.socket, path: Path, deadline: float) -> None:
    while True:
        sock.settimeout(_remaining(deadline))
        try:
            sock.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError, BlockingIOError):
            time.sleep(_RETRY_SECONDS)
        else:
            return


def _receive_manifest(
    sock: socket.socket, deadline: float, on_error: ExitStack
) -> tuple[Manifest, list[int]]:
    frames: FrameReader[Manifest] = FrameReader(Manifest)
    fds: list[int] = []
    while (manifest := frames.pop()) is None:
        sock.settimeout(_remaining(deadline))
        data, received, _, _ = socket.recv_fds(sock, 1 << 16, 1)
        for fd in received:
            on_error.callback(os.close, fd)
        fds += received
        frames.feed(data)
    return manifest, fds


def _remaining(deadline: float) -> float:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError
    return left

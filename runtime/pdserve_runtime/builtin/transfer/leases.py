"""A lease is a peer's right to read some blocks. It is named by a secret, and it expires."""

import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pdserve_runtime.cache.arena import Blocks

NO_SUCH_LEASE = "the lease is unknown, used, expired or revoked"


class RefusalError(Exception):
    """Refuses a peer's request. The message is sent to the peer."""


@dataclass
class Lease:
    blocks: Blocks
    prompt_digest: bytes
    expires: float
    on_end: Callable[[bool], object]  # its argument says whether the lease expired


class Leases:
    """The open leases, safe for threads. A lease cannot end while it is in `use`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._lock = threading.RLock()
        self._leases: dict[str, Lease] = {}

    def grant(self, blocks: Blocks, prompt_digest: bytes, on_end: Callable[[bool], object]) -> str:
        secret = secrets.token_urlsafe(24)
        with self._lock:
            expires = time.monotonic() + self._seconds
            self._leases[secret] = Lease(blocks, prompt_digest, expires, on_end)
        return secret

    def is_open(self, secret: str) -> bool:
        return secret in self._leases

    @contextmanager
    def use(self, secret: str) -> Iterator[Lease]:
        """Each use renews the lease, so a long transfer that makes progress keeps it."""
        with self._lock:
            lease = self._leases.get(secret)
            if lease is None:
                raise RefusalError(NO_SUCH_LEASE)
            yield lease
            lease.expires = time.monotonic() + self._seconds

    def end(self, secret: str, *, expired: bool = False) -> None:
        with self._lock:
            lease = self._leases.pop(secret, None)
            if lease is not None:
                lease.on_end(expired)

    def end_expired(self) -> None:
        now = time.monotonic()
        with self._lock:
            for secret in [s for s, lease in self._leases.items() if lease.expires <= now]:
                self.end(secret, expired=True)

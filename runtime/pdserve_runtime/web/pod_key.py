"""The secret by which a model pod knows its own routers, its peers and the operator."""

import hmac
from pathlib import Path

from aiohttp import web

from pdserve_runtime.errors import FatalError


def bearer_token(request: web.Request) -> bytes:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip().encode(errors="surrogateescape") if scheme.lower() == "bearer" else b""


class PodKey:
    """Reads the file at each use, since the kubelet rewrites it when its Secret changes.

    Callers send the first line and pods accept every line, so a key can change under load.
    """

    def __init__(self, file: str | None) -> None:
        self._file = Path(file) if file else None
        if self._file and not self._keys():
            raise FatalError("InvalidConfig", f"the pod key {file} is missing or empty")

    def headers(self) -> dict[str, str]:
        """What a request to a model pod must carry."""
        keys = self._keys()
        return {"Authorization": f"Bearer {keys[0].decode(errors='replace')}"} if keys else {}

    def admits(self, request: web.Request) -> bool:
        given = bearer_token(request)
        return not self._file or any(hmac.compare_digest(given, key) for key in self._keys())

    def _keys(self) -> list[bytes]:
        try:
            return self._file.read_bytes().split() if self._file else []
        except OSError:
            return []

"""Remembers, through restarts of its containers, the fingerprint with which a pod first served.

Gates stay open across a restart until the operator closes them. While the operator is down, only
this record keeps a pod from serving files that were replaced.
"""

from pathlib import Path


class ServedFingerprint:
    def __init__(self, file: str | None) -> None:
        self._file = Path(file) if file else None
        self._known = self._file.read_text() if self._file and self._file.exists() else ""

    def allows(self, fingerprint: str) -> bool:
        return self._known in ("", fingerprint)

    def record(self, fingerprint: str) -> None:
        if self._file and not self._known:
            self._file.write_text(fingerprint)
            self._known = fingerprint

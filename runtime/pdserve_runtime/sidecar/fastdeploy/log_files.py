"""Copies FastDeploy's log files to standard output. Its workers write nowhere else.

The files quote prompts at any log level, and a later start may repeat their lines. So the copying
ends for good before the pod's first request, and from then on only a file's name is told.
"""

import asyncio
import logging
import os
import re
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NoReturn

from pdserve_runtime.sidecar.processes import Process

log = logging.getLogger(__name__)

_EVERY_SECONDS = 0.5
_CHUNK_BYTES = 1 << 20
_BACKLOG_BYTES = 64 << 10  # the most to copy of each old file, which may hold gigabytes
_HEAD_BYTES = 256
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_ERROR = re.compile(rb"ERROR|CRITICAL|\[[^]]*\] \[ *ERROR\]|[\w.]*(Error|Exception):")


@dataclass
class _Position:
    offset: int = 0
    head: bytes = b""  # the first bytes, which show that a restart has rewritten the file in place
    size: int = 0


class LogFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._served_mark = folder / ".served"  # tells a restarted supervisor not to copy
        self._quoting = not self._served_mark.exists()
        self._positions: dict[int, _Position] = {}  # by inode, which outlasts rotation and links
        self._copying = threading.Lock()
        self._first = True
        self._last_error = ""

    async def follow(self) -> NoReturn:
        try:
            while True:
                await asyncio.to_thread(self.copy)
                await asyncio.sleep(_EVERY_SECONDS)
        finally:
            self.copy(last_words=True)

    def begin_run(self, server: Process) -> None:
        self._last_error = ""

    def last_error(self) -> str:
        self.copy(last_words=True)
        return self._last_error

    def stop_quoting(self) -> None:
        self.copy(last_words=True)
        with self._copying:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._served_mark.touch()
            if self._quoting:
                log.info("the files in %s may quote prompts, so their copy ends here", self._folder)
            self._quoting, self._last_error = False, ""

    def copy(self, *, last_words: bool = False) -> None:
        with self._copying:
            before, self._positions = self._positions, {}
            for path in sorted(self._folder.rglob("*")):
                with suppress(OSError):
                    if path.is_file() and not path.is_symlink():
                        self._copy_file(path, before, last_words)
            self._first = False
            sys.stdout.buffer.flush()

    def _copy_file(self, path: Path, before: dict[int, _Position], last_words: bool) -> None:
        with path.open("rb") as file:
            stat, head = os.fstat(file.fileno()), file.read(_HEAD_BYTES)
            start = max(0, stat.st_size - _BACKLOG_BYTES) if self._first else 0
            position = before.get(stat.st_ino, _Position(start))
            if stat.st_size < position.offset or not head.startswith(position.head):
                position = _Position()
            self._positions[stat.st_ino] = position
            quiet = last_words or stat.st_size == position.size
            position.head, position.size = head, stat.st_size
            name = os.fsencode(path.relative_to(self._folder))
            while position.offset < stat.st_size and (data := _lines(file, position, quiet)):
                for line in _COLOUR.sub(b"", data).splitlines():
                    if self._quoting:
                        sys.stdout.buffer.write(b"[%s] %s\n" % (name, line))
                    if _ERROR.match(line):
                        quote = (name + b": " + line[-300:]).decode(errors="replace")
                        self._last_error = quote if self._quoting else f"in {path}"


def _lines(file: BinaryIO, position: _Position, quiet: bool) -> bytes:
    """Reads whole lines. An unfinished one waits, unless its writer is quiet or it is very long."""
    data = os.pread(file.fileno(), _CHUNK_BYTES, position.offset)
    whole = data[: data.rfind(b"\n") + 1]
    data = whole or (data if quiet or len(data) == _CHUNK_BYTES else b"")
    position.offset += len(data)
    return data

"""Finds the cause of an engine's death in a copy of its console.

Once a run has served, an error may quote a prompt. So from then on only the error's type is told.
"""

import asyncio
import os
import re
import threading
import time
from pathlib import Path
from typing import NoReturn

from pdserve_runtime.sidecar.processes import Process

_EVERY_SECONDS = 0.5
_KEPT_BYTES = 1 << 20  # the container's own log keeps every line, so the copy need not
_RECENT_SECONDS = 30  # an older error of a serving engine was some request's, and killed nothing
_QUOTED_CHARS = 400
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# The last line of a traceback, or argparse's complaint, after any prefix that a logger adds.
_ERROR = re.compile(r"(?:^|[])] )(?:[\w.]+\.)?(\w*(?:Error|Exception)|[\w ]+: error): (.*)")
# The lines after this error name the setting, and say what is wrong with it.
_CONTINUED = "ValidationError"
_SAFE_TO_QUOTE = "OutOfMemoryError"


class Console:
    def __init__(
        self, file: Path, *, harmless: tuple[str, ...], aftershocks: tuple[str, ...]
    ) -> None:
        """Each holds words of errors: of those that end only a request, or follow from another."""
        self._file, self._harmless, self._aftershocks = file, harmless, aftershocks
        self._served_mark = file.with_suffix(".served")  # names the run, for a restarted supervisor
        self._offset = file.stat().st_size if file.exists() else 0
        self._reading = threading.Lock()
        self._run, self._quoting = "", False
        self._error, self._error_at, self._lines_due = "", 0.0, 0

    async def follow(self) -> NoReturn:
        while True:
            await asyncio.to_thread(self._read)
            await asyncio.sleep(_EVERY_SECONDS)

    def begin_run(self, server: Process) -> None:
        self._read()
        self._run, self._error = repr(server), ""
        mark = self._served_mark
        self._quoting = not (mark.exists() and mark.read_text() == self._run)

    def stop_quoting(self) -> None:
        self._read()
        self._served_mark.write_text(self._run)
        self._quoting, self._error, self._lines_due = False, "", 0

    def last_error(self) -> str:
        self._read()
        return self._recent_error()[:_QUOTED_CHARS]

    def _recent_error(self) -> str:
        is_recent = time.monotonic() - self._error_at < _RECENT_SECONDS
        return self._error if self._quoting or is_recent else ""

    def _read(self) -> None:
        with self._reading:
            if not self._file.exists():
                return
            with self._file.open("rb") as file:
                file.seek(self._offset)
                while (line := file.readline(_KEPT_BYTES)).endswith(b"\n") or line[
                    _KEPT_BYTES - 1 :
                ]:
                    self._offset += len(line)
                    self._note(_COLOUR.sub("", line[:4096].decode(errors="replace")).rstrip())
            if self._offset > _KEPT_BYTES:
                os.truncate(self._file, 0)  # the writer appends, so it goes on at the start
                self._offset = 0

    def _note(self, line: str) -> None:
        if self._lines_due and "http" not in line:
            self._lines_due -= 1
            self._error += " " + re.sub(r"^(\([^)]*\) )?(ERROR [^]]*\] )?", "", line).strip()
            if "[type=" in line:
                self._lines_due = 0
        elif (found := _ERROR.search(line)) and not any(one in line for one in self._harmless):
            if self._recent_error() and any(one in line for one in self._aftershocks):
                return
            kind, words = found.groups()
            quoting = self._quoting or kind == _SAFE_TO_QUOTE
            self._error = f"{kind}: {words}" if quoting else f"{kind}; see the container's log"
            self._error_at = time.monotonic()
            self._lines_due = 2 * (self._quoting and kind == _CONTINUED)

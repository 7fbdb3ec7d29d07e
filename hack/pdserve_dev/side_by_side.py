"""Running commands at the same time, with output that reads as if they had run in turn."""

import os
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

from pdserve_dev import commands
from pdserve_dev.errors import ToolError
from pdserve_dev.progress import say


class _Job:
    """A running command, whose output waits in a file until its turn comes."""

    def __init__(self, command: Sequence[str], stack: ExitStack) -> None:
        self.name = f"`{shlex.join(command)}`"
        self._log: IO[bytes] = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._shown = 0
        stack.callback(self._show_new_output)  # what an interrupted command says as it cleans up
        self._process = stack.enter_context(commands.started(command, log=self._log))

    def follow(self) -> bool:
        """Show the output until the command ends, and return whether it succeeded."""
        say(f"The output of {self.name}")
        while self._process.poll() is None:
            self._show_new_output()
            time.sleep(0.2)
        self._show_new_output()
        return self._process.returncode == 0

    def _show_new_output(self) -> None:
        # The command shares this file's offset, so a seek and a read would move its next write.
        while output := os.pread(self._log.fileno(), 1 << 16, self._shown):
            self._shown += len(output)
            sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()


def run(command_lines: Sequence[Sequence[str]]) -> None:
    """Every command runs to its end, whatever becomes of the others."""
    with ExitStack() as stack:
        jobs = [_Job(command, stack) for command in command_lines]
        say(f"Running side by side: {' and '.join(job.name for job in jobs)}")
        failed = [job.name for job in jobs if not job.follow()]
    if failed:
        raise ToolError(f"{' and '.join(failed)} failed; the output is above")

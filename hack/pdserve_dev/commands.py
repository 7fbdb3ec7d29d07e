"""Running other programs, each with a deadline."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NoReturn

from pdserve_dev.errors import ToolError, uninterrupted

Command = Sequence[str | Path]
Environment = Mapping[str, str]

_TAIL_LINES = 30
_GRACE_SECONDS = 10


def output(
    command: Command,
    *,
    seconds: float = 120,
    stdin: str = "",
    env: Environment | None = None,
    cwd: Path | None = None,
) -> str:
    """Run quietly and return standard output. A failure quotes what the program said."""
    pipe = subprocess.PIPE
    with (
        _checked(command, seconds),
        _stopped_on_exit(
            subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, env=env, cwd=cwd
            )
        ) as process,
    ):
        out, err = process.communicate(stdin, timeout=seconds)
    if process.returncode:
        raise ToolError(f"{_failure(command, process.returncode)}:\n{tail(out + err)}")
    return out


def show(command: Command, *, seconds: float, env: Environment | None = None) -> None:
    """Run a slow program with its output on our standard error, so that its progress shows."""
    with (
        _checked(command, seconds),
        _stopped_on_exit(
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=sys.stderr, text=True, env=env
            )
        ) as process,
    ):
        process.wait(seconds)
    if process.returncode:
        raise ToolError(_failure(command, process.returncode))


def succeeds(command: Command, *, seconds: float = 20, env: Environment | None = None) -> bool:
    try:
        output(command, seconds=seconds, env=env)
    except ToolError:
        return False
    return True


@contextmanager
def started(
    command: Command, *, env: Environment | None = None, log: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[str]]:
    """Run a program for as long as the block lasts. Its output goes to `log`, or else with ours."""
    with _checked(command, 0):
        process = subprocess.Popen(command, text=True, env=env, stdout=log, stderr=log)
    with _stopped_on_exit(process):
        try:
            yield process
        except KeyboardInterrupt:
            # Ctrl-C has reached the program too. Let it tidy up, as pytest's fixtures do.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            raise


def become(command: Command, *, env: Environment) -> NoReturn:
    """Replace this process, so that signals and the exit status are the program's own."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    with _checked(command, 0):
        os.execvpe(command[0], tuple(command), env)


def tail(text: str) -> str:
    return "\n".join(text.strip().splitlines()[-_TAIL_LINES:])


@contextmanager
def _stopped_on_exit(process: subprocess.Popen[str]) -> Iterator[subprocess.Popen[str]]:
    try:
        yield process
    finally:
        # SIGTERM first: helm, for one, leaves its release locked when it is killed outright.
        with uninterrupted():
            process.terminate()
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextmanager
def _checked(command: Command, seconds: float) -> Iterator[None]:
    try:
        yield
    except subprocess.TimeoutExpired:
        raise ToolError(f"waited {seconds:g} s for `{_spell(command)}`") from None
    except (FileNotFoundError, PermissionError) as error:
        raise ToolError(f"cannot run {command[0]}: {error.strerror}") from None


def _failure(command: Command, status: int) -> str:
    return f"`{_spell(command)}` exited with status {status}"


def _spell(command: Command) -> str:
    return shlex.join(map(str, command))

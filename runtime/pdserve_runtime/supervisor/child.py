"""A child process and the channel to it."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic

from pdserve_runtime.channel import AsyncChannel, Incoming
from pdserve_runtime.errors import FatalError
from pdserve_runtime.launch import LAUNCH_ENV, Crash, Fatal, Launch, Ping
from pdserve_runtime.options import Options
from pdserve_runtime.supervisor.watchdog import Watchdog

_EXIT_SECONDS = 5
_KILL_SECONDS = 120  # freeing a GPU's memory can take long


class Child(Generic[Incoming]):
    def __init__(
        self, process: asyncio.subprocess.Process, channel: AsyncChannel[Incoming], options: Options
    ) -> None:
        self.process, self.channel = process, channel
        self._ending = ""
        self._watchdog = Watchdog(process.pid, lambda: channel.send(Ping()), options)

    async def kill_if_frozen(self) -> None:
        self._ending = f"{await self._watchdog.verdict()}, and was killed"
        with suppress(ProcessLookupError):
            self.process.kill()
        self.channel.abort()  # one that is stuck in the kernel outlives even SIGKILL

    async def messages(self) -> AsyncIterator[Incoming]:
        """Ends when the child does. A fatal cause that it reports is raised here."""
        with suppress(ConnectionError):
            while True:
                message = await self.channel.receive()
                if isinstance(message, Fatal):
                    raise FatalError(message.reason, message.message)
                if isinstance(message, Crash):
                    self._ending = f"raised {message.message}"
                elif isinstance(message, Ping):
                    self._watchdog.answered()
                else:
                    yield message

    async def wait(self) -> str:
        """Says how it ended, and kills it if it takes long."""
        try:
            await asyncio.wait_for(self.process.wait(), _EXIT_SECONDS)
        except TimeoutError:
            with suppress(ProcessLookupError):
                self.process.kill()
        try:
            code = await asyncio.wait_for(self.process.wait(), _KILL_SECONDS)
        except TimeoutError:
            message = f"process {self.process.pid} still runs {_KILL_SECONDS} s after SIGKILL"
            raise FatalError("ProcessStuck", message) from None
        if self._ending:
            return self._ending
        if code == -signal.SIGKILL:
            return "was killed by SIGKILL, as happens when memory runs out"
        return (
            f"was killed by {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
        )


@asynccontextmanager
async def start_child(module: str, launch: Launch, incoming: Any) -> AsyncIterator[Child[Any]]:
    ours, theirs = socket.socketpair()
    with theirs:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", module, str(theirs.fileno())),
            pass_fds=[theirs.fileno()],
            # numpy's own BLAS threads would never work, but would cost memory in each process.
            env=os.environ | {LAUNCH_ENV: launch.model_dump_json(), "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops them in order
        )
    channel: AsyncChannel[Any] = await AsyncChannel.open(ours, incoming | Fatal | Crash | Ping)
    child = Child(process, channel, launch.options)
    watching = asyncio.create_task(child.kill_if_frozen())
    try:
        yield child
    finally:
        watching.cancel()
        with suppress(ProcessLookupError):
            process.terminate()
        try:
            await child.wait()
        except asyncio.CancelledError:
            await child.wait()  # even so, or the owner might stop before its engine has
            raise
        finally:
            child.channel.close()

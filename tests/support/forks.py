"""Starts the runtime's programs as forks of a process that has already imported them.

Imports are most of the cost of a start: about 2 s for an engine, and 0.5 s for the others. A fork
is still a process of its own, which runs the program's real `__main__`. A supervisor starts its
own children as it does in a pod, and `pdserve local` starts everything that way.

Run as a program, this file is the process that forks.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import site
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

from pdserve_runtime.builtin.engine.tuning import tune_process
from pdserve_runtime.process.host import die_with_parent

ENGINE = "pdserve_runtime.builtin.engine"
# For each program, the modules to import before forking.
_IMPORTS = {
    ENGINE: [f"{ENGINE}.start"],
    "pdserve_runtime.builtin.owner": ["pdserve_runtime.builtin.owner.main"],
    "pdserve_runtime.router": ["pdserve_runtime.router.main"],
    "pdserve_runtime.supervisor": [
        "pdserve_runtime.supervisor.main",
        "pdserve_runtime.builtin.supervision.pod",
    ],
}
_MESSAGE_BYTES = 1 << 18
_ANSWER_SECONDS = 120

_parents = None  # by program and library path, while forking is on


@contextmanager
def forking():
    """Turns forking on. Benchmarks leave it off, since forks share memory and hide start times."""
    global _parents
    _parents = {}
    try:
        yield
    finally:
        for parent in _parents.values():
            parent.stop()
        _parents = None


def start(command, env, *, stdin=None, output=None):
    """Like `subprocess.Popen`. The process dies with this one, and SIGINT stops it."""
    program = command[2] if command[:2] == [sys.executable, "-m"] else None
    if _parents is None or program not in _IMPORTS:
        files = {"stdin": stdin, "stdout": output, "stderr": output}
        return subprocess.Popen(command, env=env, preexec_fn=_be_stoppable, **files)
    # The loader reads the library path only when a process begins, so a fork cannot change it.
    key = program, env.get("LD_LIBRARY_PATH")
    if key not in _parents:
        _parents[key] = _Parent(*key)
    fds = [stdin.fileno() if stdin else 0, *([output.fileno()] * 2 if output else [1, 2])]
    return _Fork(_parents[key], command, env, fds)


def _be_stoppable():
    die_with_parent()
    # A script's background job ignores SIGINT, and its children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


class _Parent:
    """The test's end of a process that forks one program."""

    def __init__(self, program, library_path):
        self._lock = threading.Lock()
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.settimeout(_ANSWER_SECONDS)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, program],
                env=os.environ | ({"LD_LIBRARY_PATH": library_path} if library_path else {}),
                stdin=theirs,
                start_new_session=True,  # so that it outlives Ctrl-C, and the clean-up can use it
            )

    def ask(self, request, fds=()):
        with self._lock:
            socket.send_fds(self._socket, [json.dumps(request).encode()], fds)
            answer = self._socket.recv(_MESSAGE_BYTES)
        assert answer, f"{self._process.args} ended"
        return json.loads(answer)

    def stop(self):
        self._process.kill()
        self._process.wait()
        self._socket.close()


class _Fork:
    """The part of `subprocess.Popen` that the tests use."""

    def __init__(self, parent, command, env, fds):
        self._parent, self.args, self.returncode = parent, list(map(str, command)), None
        self.pid = parent.ask({"command": self.args, "env": env}, fds)

    def poll(self):
        if self.returncode is None:
            self.returncode = self._parent.ask({"poll": self.pid})
        return self.returncode

    def wait(self, timeout=_ANSWER_SECONDS):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:  # until a poll reaps the process, no other can take its pid
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve(program):
    """Answers the test's requests until it ends. Each fork runs the program and then returns."""
    if program == ENGINE:
        tune_process(threads=1)  # Paddle reads these settings on import
    for module in _IMPORTS[program]:
        importlib.import_module(module)
    gc.freeze()  # otherwise a fork's first collection would copy every page of objects
    test = socket.socket(fileno=os.dup(0))
    while True:
        data, fds, _, _ = socket.recv_fds(test, _MESSAGE_BYTES, 3)
        if not data:
            return
        request = json.loads(data)
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            test.send(json.dumps(os.waitstatus_to_exitcode(status) if ended else None).encode())
        elif os.fork():
            for fd in fds:
                os.close(fd)
        else:
            _become(request["command"], request["env"], fds)
            with test:  # the pid goes last, since the test may signal as soon as it has it
                test.send(b"%d" % os.getpid())
            runpy.run_module(program, run_name="__main__", alter_sys=True)
            return


def _become(command, env, fds):
    """Gives a fork the files, arguments and environment that a new process would have had."""
    _be_stoppable()
    for number, fd in enumerate(fds):
        os.dup2(fd, number)
        os.close(fd)
    os.environ.clear()
    os.environ |= env
    time.tzset()
    sys.orig_argv, sys.argv = command, command[2:]
    if "PYTHONPATH" in env:
        sys.path[:0] = env["PYTHONPATH"].split(os.pathsep)
        sys.modules.pop("sitecustomize", None)
        site.execsitecustomize()


if __name__ == "__main__":
    _serve(sys.argv[1])

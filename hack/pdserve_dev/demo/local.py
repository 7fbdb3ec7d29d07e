"""The demo with no cluster: the same processes and router, on loopback."""

import os
import socket
import urllib.error
import urllib.request
from pathlib import Path

from pdserve_dev import commands, machine, paths, virtualenv
from pdserve_dev.demo import chat
from pdserve_dev.errors import ToolError
from pdserve_dev.progress import step, wait_for

_START_SECONDS = 1800  # the first start downloads the model
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run_builtin() -> None:
    machine.require_paddle_support("the demo with no cluster")
    virtualenv.install("cpu")
    _run(chat.QUICKSTART, os.environ)


def run_vllm(vllm: str) -> None:
    """This runs under hack/engines, which downloads the model and leaves no outside network."""
    environment = os.environ | {
        "PATH": os.pathsep.join((str(Path(vllm).parent), *os.get_exec_path())),
        "HF_HUB_CACHE": str(paths.MODEL_CACHE),
        "HF_HUB_OFFLINE": "1",
    }
    _run(chat.WITH_VLLM, environment)


def _run(demo: chat.Demo, environment: commands.Environment) -> None:
    port = _free_port()
    url = f"http://127.0.0.1:{port}"
    command: commands.Command = [paths.VENV_BIN / "pdserve", "local", demo.manifest]
    with commands.started([*command, f"--port={port}"], env=environment) as server:

        def ready() -> bool:
            if server.poll() is not None:
                raise ToolError(f"`pdserve local` exited with status {server.returncode}")
            try:
                with _HTTP.open(f"{url}/readyz", timeout=5):
                    return True
            except OSError:
                return False

        with step("Starting a prefill process, a decode process and the router"):
            wait_for(f"{url}/readyz", ready, seconds=_START_SECONDS)
        demo.print_answer(_ask(url, demo))


def _ask(url: str, demo: chat.Demo) -> str:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url + chat.ROUTE, demo.request.encode(), headers)
    try:
        with _HTTP.open(request, timeout=120) as response:
            return str(response.read().decode())
    except urllib.error.HTTPError as error:
        raise ToolError(f"the router answered {error.code}: {error.read().decode()}") from None
    except OSError as error:
        raise ToolError(f"no answer from {url}: {error}") from None


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])

"""The demo with no cluster: the same processes and router, on loopback."""

import socket
import urllib.error
import urllib.request

from pdserve_dev import commands, machine, paths, virtualenv
from pdserve_dev.demo import chat
from pdserve_dev.errors import ToolError
from pdserve_dev.progress import step, wait_for

_START_SECONDS = 1800  # the first start downloads the model
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run() -> None:
    machine.require_paddle_support("the demo with no cluster")
    virtualenv.install("cpu")
    port = _free_port()
    url = f"http://127.0.0.1:{port}"
    command: commands.Command = [paths.VENV_BIN / "pdserve", "local", chat.QUICKSTART]
    with commands.started([*command, f"--port={port}"]) as server:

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
        chat.print_answer(_ask(url))


def _ask(url: str) -> str:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url + chat.ROUTE, chat.REQUEST.encode(), headers)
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

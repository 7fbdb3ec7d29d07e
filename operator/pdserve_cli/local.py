"""`pdserve local`: the pods' own processes and router, on loopback, with no cluster."""

import asyncio
import os
import secrets
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import aiohttp
import typer

from pdserve_operator.api import PDDeployment
from pdserve_operator.api.names import MODEL_ROLES
from pdserve_operator.api.quantity import to_bytes
from pdserve_operator.render.config import pod_config, router_config
from pdserve_runtime.checkpoint.commits import resolve_commits
from pdserve_runtime.contract import (
    COMMITS_ENV,
    CONFIG_ENV,
    CPU_REQUEST_ENV,
    POD_IP_ENV,
    ROUTER_COMMAND,
    SUPERVISOR_COMMAND,
    StaticDiscovery,
)
from pdserve_runtime.errors import FatalError
from pdserve_runtime.process.host import die_with_parent
from pdserve_runtime.process.logs import FORMAT_ENV

HOST = "127.0.0.1"
_STOP_SECONDS = 15
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Program:
    name: str
    port: int
    command: list[str]
    env: dict[str, str]


class LocalError(Exception):
    pass


def run(deployment: PDDeployment, port: int) -> None:
    try:
        with tempfile.NamedTemporaryFile("w", prefix="pdserve-pod-key-") as pod_key:
            print(secrets.token_hex(32), file=pod_key, flush=True)
            asyncio.run(_serve(_programs(deployment, port, pod_key.name)))
    except LocalError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None


def _programs(deployment: PDDeployment, port: int, pod_key_file: str) -> list[Program]:
    """One program for each model pod, and the router's last."""
    spec = deployment.spec
    if not spec.abilities.embedded:
        raise LocalError(f"spec.engine is {spec.engine}, which runs only from its image, in a pod")
    if not spec.decode.replicas:
        raise LocalError("spec.decode.replicas is 0, so nothing could answer")
    pods = [(role, index) for role in MODEL_ROLES for index in range(spec.role(role).replicas)]
    cores = max(1, len(os.sched_getaffinity(0)) // len(pods))
    gpus = _gpus(len(pods))
    shared = {"host": HOST, "admin_port": None, "pod_key_file": pod_key_file}
    commits, programs = _commits(deployment), []
    for (role, index), pod_port in zip(pods, _free_ports(len(pods), port), strict=True):
        limit = spec.role(role).resources.limits.get("memory")
        config = pod_config(deployment, role).model_copy(
            update=shared
            | {
                "port": pod_port,
                "transfer_port": 0,
                "served_fingerprint_file": None,
                "memory_limit": None if limit is None else to_bytes(limit),
            }
        )
        env = {CONFIG_ENV: config.model_dump_json(), POD_IP_ENV: HOST, CPU_REQUEST_ENV: str(cores)}
        env[COMMITS_ENV] = commits
        env["UCX_NET_DEVICES"] = "lo"  # or NIXL would listen on every address of the machine
        if config.device == "gpu":
            env["CUDA_VISIBLE_DEVICES"] = gpus.pop(0)
        command = [*SUPERVISOR_COMMAND, *spec.role(role).args]
        programs.append(Program(f"{role}-{index}", pod_port, command, env))

    discovery = StaticDiscovery(addresses=[f"{HOST}:{program.port}" for program in programs])
    router = router_config(deployment).model_copy(
        update=shared | {"port": port, "discovery": discovery, "api_key_file": None}
    )
    env = {CONFIG_ENV: router.model_dump_json()}
    return [*programs, Program("router", port, list(ROUTER_COMMAND), env)]


def _commits(deployment: PDDeployment) -> str:
    """Looks Hub branches up once for all pods, since a branch could move between two lookups."""
    try:
        return resolve_commits(pod_config(deployment, "decode")).model_dump_json()
    except FatalError as error:
        raise LocalError(str(error)) from error


def _gpus(count: int) -> list[str]:
    """A GPU for each pod. A pod for which none is left gets "", and fails with NoCudaDevice."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return list(map(str, range(count))) if visible is None else visible.split(",") + [""] * count


def _free_ports(count: int, router_port: int) -> list[int]:
    with ExitStack() as held:
        try:
            held.enter_context(socket.create_server((HOST, router_port)))
        except OSError as error:
            raise LocalError(f"cannot listen on port {router_port}; try --port: {error}") from error
        sockets = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in sockets]


async def _serve(programs: list[Program]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    tasks = [asyncio.create_task(_run(program)) for program in programs]
    announcer = asyncio.create_task(_announce(f"http://{HOST}:{programs[-1].port}"))
    stopped = asyncio.create_task(stop.wait())
    done, _ = await asyncio.wait([stopped, *tasks], return_when=asyncio.FIRST_COMPLETED)
    for task in (announcer, stopped, *tasks):
        task.cancel()
    await asyncio.wait(tasks)
    for task in done:
        task.result()


async def _run(program: Program) -> None:
    """Shows a program's output under its name. Its exit is an error, as nothing restarts it."""
    typer.echo(f"{program.name} is at http://{HOST}:{program.port}")
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, *program.command[1:]),
        env={FORMAT_ENV: "text"} | os.environ | program.env,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        limit=1 << 24,  # asyncio fails on a line that is longer than this
        start_new_session=True,
        preexec_fn=die_with_parent,
    )
    assert process.stdout is not None
    last = ""
    try:
        async for line in process.stdout:
            last = line.decode(errors="replace").rstrip()
            typer.echo(f"[{program.name}] {last}", err=True)
        raise LocalError(f"{program.name} exited with code {await process.wait()}: {last}")
    finally:
        with suppress(ProcessLookupError):
            process.send_signal(signal.SIGINT)  # SIGTERM would first wait for a drain
            try:
                await asyncio.wait_for(process.communicate(), _STOP_SECONDS)
            except TimeoutError:
                process.kill()


async def _announce(url: str) -> None:
    """Prints the endpoint once it is ready. The pods' start-up deadline bounds the wait."""
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        while True:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with http.get(f"{url}/readyz"):
                    typer.echo(f"Ready: the OpenAI endpoint is {url}/v1")
                    return
            await asyncio.sleep(_POLL_SECONDS)

"""The `pdserve` command. Each subcommand imports what it needs, so that the rest start fast."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    from pdserve_operator.api import Defaults, PDDeployment

app = typer.Typer(
    help="Serve an LLM with prefill and decode in separate pods.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

File = Annotated[Path, typer.Argument(metavar="FILE", help="YAML or JSON with one PDDeployment.")]
ChartDefaults = Annotated[
    str,
    typer.Option(
        "--defaults",
        envvar="PDSERVE_DEFAULTS",
        metavar="JSON",
        help="Images and pod defaults, as the chart gives them to the operator.",
    ),
]


@app.command()
def render(file: File, defaults: ChartDefaults = "{}") -> None:
    """Validate FILE, and print the objects that the operator would create."""
    import yaml

    from pdserve_operator.render import TemplateError, children

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    try:
        objects = children(_load(file), _parse_defaults(defaults))
    except TemplateError as error:
        _fail(f"{file}: {error}")
    typer.echo(yaml.dump_all(objects, Dumper=Dumper, sort_keys=False), nl=False)


@app.command()
def local(
    file: File,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The router's port.")] = 8000,
) -> None:
    """Serve FILE on this machine, with the same processes and no cluster."""
    deployment = _load(file)

    from pdserve_cli.local import run

    run(deployment, port)


@app.command()
def operator(
    defaults: ChartDefaults = "{}",
    namespace: Annotated[
        str | None, typer.Option(help="Work in this namespace alone, and not in all.")
    ] = None,
    lease: Annotated[
        str | None,
        typer.Option(metavar="NAMESPACE/NAME", help="Work only while holding this Lease."),
    ] = None,
    resync_seconds: Annotated[
        float, typer.Option(min=0.1, help="The time between full lists.")
    ] = 30,
    health_port: Annotated[int, typer.Option(min=1, max=65535, help="Serves /healthz.")] = 8080,
) -> None:
    """Run the operator, as its pod's service account or in the current kubeconfig context."""
    import asyncio
    import logging

    from pdserve_operator.kube import ApiError, StartError
    from pdserve_operator.leadership import LeadershipLost
    from pdserve_operator.main import Settings, run
    from pdserve_operator.objects import Key
    from pdserve_operator.watches import WatchError
    from pdserve_runtime.errors import ungrouped

    if lease is not None and not re.fullmatch(r"[^/]+/[^/]+", lease):
        _fail(f"--lease must be NAMESPACE/NAME, not {lease!r}")
    settings = Settings(
        defaults=_parse_defaults(defaults),
        namespace=namespace,
        lease=Key(*lease.split("/")) if lease else None,
        health_port=health_port,
        resync_seconds=resync_seconds,
    )
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)  # it has a line for every event
    logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)  # it wants the signals
    try:
        with ungrouped():
            asyncio.run(run(settings))
    except (ApiError, LeadershipLost, StartError, WatchError) as error:
        _fail(str(error))


def _load(file: Path) -> "PDDeployment":
    from pdserve_cli.manifest import ManifestError, load_deployment

    try:
        return load_deployment(file)
    except ManifestError as error:
        _fail(str(error))


def _parse_defaults(text: str) -> "Defaults":
    from pydantic import ValidationError

    from pdserve_operator.api import Defaults, describe_errors

    try:
        return Defaults.model_validate_json(text, extra="forbid")
    except ValidationError as error:
        _fail("\n".join(f"--defaults: {line}" for line in describe_errors(error)))


def _fail(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(1)

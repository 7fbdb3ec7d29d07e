"""The checkout's .venv. This runs before it exists, so it imports only the standard library."""

import os
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path

from pdserve_dev import caching, commands, paths
from pdserve_dev.pip_settings import PipSettings
from pdserve_dev.progress import step

PYTHON = paths.VENV_BIN / "python"
UV = paths.VENV_BIN / "uv"


def enter(script: str) -> None:
    """Return only inside an up-to-date .venv, restarting `script` there if need be."""
    install()
    if Path(sys.prefix).resolve() != paths.VENV.resolve():
        os.execv(PYTHON, [str(PYTHON), script, *sys.argv[1:]])


def install(*extras: str) -> None:
    """Install the project, editable, with these extras and with what hack/ itself needs."""
    pyproject = tomllib.loads((paths.REPO / "pyproject.toml").read_text())
    inputs = (
        str(paths.REPO),
        pyproject["project"],
        pyproject["dependency-groups"],
        paths.CONSTRAINTS.read_text(),
    )
    stamp = paths.VENV / "stamps" / "-".join(("pdserve", *extras))
    caching.once(stamp, inputs, lambda: _install(extras))


def _install(extras: Sequence[str]) -> None:
    if not UV.exists():
        _create()
    suffix = f"[{','.join(extras)}]" if extras else ""
    with step(f"Installing pdserve{suffix} and its dependencies into {paths.VENV}"):
        command: commands.Command = [
            *(UV, "pip", "install", "--python", PYTHON, "--directory", paths.REPO),
            *(
                "--constraints",
                paths.CONSTRAINTS.name,
                "--build-constraints",
                paths.CONSTRAINTS.name,
            ),
            *("--group", "hack", "--editable", f".{suffix}"),
        ]
        commands.show(command, seconds=1800, env=PipSettings.read().uv_environment())


def _create() -> None:
    with step(f"Creating {paths.VENV}, with uv"):
        commands.output([sys.executable, "-m", "venv", paths.VENV])
        pip: commands.Command = [PYTHON, "-m", "pip", "--disable-pip-version-check"]
        commands.output([*pip, "install", "--constraint", paths.CONSTRAINTS, "uv"], seconds=600)

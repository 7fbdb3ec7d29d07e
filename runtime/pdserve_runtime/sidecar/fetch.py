"""An init container: downloads Hub models, and links them where the engine is told to look."""

import asyncio
import logging
from functools import partial
from pathlib import Path

from pdserve_runtime.checkpoint.commits import hub_sources, resolve_commits
from pdserve_runtime.checkpoint.hub import fetch_files
from pdserve_runtime.contract import Commits, PodConfig, StockSettings, adapter_source
from pdserve_runtime.errors import FatalError
from pdserve_runtime.process import lifecycle


async def fetch() -> None:
    config = lifecycle.read_config(PodConfig)
    settings = lifecycle.read_settings(StockSettings, config)
    lifecycle.cancel_on_signals()
    sources, links = hub_sources(config), _links(settings)
    name, seconds = config.model.name, config.startup_timeout_seconds
    try:
        async with asyncio.timeout(seconds):
            commits = (await asyncio.to_thread(resolve_commits, config)).by_source()
            for field, (name, _) in sources.items():
                await asyncio.to_thread(_fetch_and_link, name, commits[field], links[field])
    except TimeoutError:
        raise FatalError("StartupTimeout", f"still fetching {name} after {seconds:g} s") from None


def fetched_commits(config: PodConfig, settings: StockSettings) -> Commits:
    """What the init container got. The Hub's cache names each linked folder after its commit."""
    links = _links(settings)
    fetched = [field for field in hub_sources(config) if links[field].is_symlink()]
    return Commits.from_sources({field: links[field].readlink().name for field in fetched})


def _links(settings: StockSettings) -> dict[str, Path]:
    folders = {"model": settings.model_folder, "draft": settings.draft_folder}
    folders |= {adapter_source(name): folder for name, folder in settings.adapter_folders.items()}
    return {field: Path(folder) for field, folder in folders.items() if folder}


def _fetch_and_link(name: str, commit: str, link: Path) -> None:
    folder = fetch_files(name, commit, partial(logging.info, "fetching %s: %s", name))
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(folder)


if __name__ == "__main__":
    lifecycle.run_and_exit("fetch", fetch)

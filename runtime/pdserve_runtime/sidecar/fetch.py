"""An init container: downloads Hub models, and links them where the engine is told to look."""

import asyncio
import logging
from functools import partial
from pathlib import Path

from pdserve_runtime.checkpoint.hub import fetch_files
from pdserve_runtime.contract import PodConfig, StockSettings, is_hub_id
from pdserve_runtime.errors import FatalError
from pdserve_runtime.process import lifecycle


async def fetch() -> None:
    config = lifecycle.read_config(PodConfig)
    settings = lifecycle.read_settings(StockSettings, config)
    lifecycle.cancel_on_signals()
    sources = [(config.model.name, config.model.revision, settings.model_folder)]
    if config.speculative and config.speculative.model and settings.mtp_folder:
        sources.append((config.speculative.model, None, settings.mtp_folder))
    seconds = config.startup_timeout_seconds
    try:
        async with asyncio.timeout(seconds):
            for name, revision, link in sources:
                if is_hub_id(name):
                    await asyncio.to_thread(_fetch_and_link, name, revision, Path(link))
    except TimeoutError:
        raise FatalError("StartupTimeout", f"still fetching {name} after {seconds:g} s") from None


def _fetch_and_link(name: str, revision: str | None, link: Path) -> None:
    folder = fetch_files(name, revision, partial(logging.info, "fetching %s: %s", name))
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(folder)


if __name__ == "__main__":
    lifecycle.run_and_exit("fetch", fetch)

"""FastDeploy's cache_ready_signal: one int32 for each rank, which its cache messager sets to 1."""

import os
import struct
from pathlib import Path


def signal_path(queue_port: int) -> Path:
    return Path(f"/dev/shm/cache_ready_signal.{queue_port}")


def why_not_set(path: Path, ranks: int, run_started: float) -> str | None:
    """Read afresh each time, since a restart replaces the file. SharedMemory would unlink it."""
    try:
        with path.open("rb") as file:
            data, changed = file.read(), os.fstat(file.fileno()).st_ctime
    except FileNotFoundError:
        return "cache_ready_signal does not exist"
    if changed < run_started:
        return "cache_ready_signal is left from an earlier run"
    if len(data) != 4 * ranks:
        return f"cache_ready_signal has {len(data) // 4} ranks, not {ranks}"
    late = [str(rank) for rank, value in enumerate(struct.unpack(f"{ranks}i", data)) if value != 1]
    return f"cache_ready_signal is not set by rank {', '.join(late)}" if late else None

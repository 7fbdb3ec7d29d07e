"""What hashing every weight adds to a pod's start, from its first process to Ready."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.report import Row, report
from pdserve_runtime.checkpoint.architecture import read_architecture
from pdserve_runtime.checkpoint.hashing import Span, hash_spans
from pdserve_runtime.checkpoint.shapes import main_shapes
from tests.support.checkpoints import write_checkpoint
from tests.support.pods import ModelPod

ROUNDS = 5
HALF_A_BILLION = {
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "tie_word_embeddings": True,
}
UNHASHED = {"PYTHONPATH": str(Path(__file__).parent / "unhashed")}


def write_model(folder: Path) -> Path:
    """Returns the weights' file. Their values do not matter to a start's time."""
    config = write_checkpoint(folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | HALF_A_BILLION))
    values = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    shapes = main_shapes(read_architecture(folder))
    weights = folder / "model.safetensors"
    save_file({name: np.resize(values, shape) for name, shape in shapes.items()}, weights)
    return weights


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(folder: Path, env: dict[str, str]) -> float:
    """The smallest warm-up and cache leave the hash the largest share of the start."""
    began = time.perf_counter()
    with ModelPod(folder, env=env, max_length=16, max_sequences=1) as pod:
        pod.wait_ready()
        return time.perf_counter() - began


def read(path: Path) -> float:
    began, buffer = time.perf_counter(), bytearray(1 << 18)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return time.perf_counter() - began


def read_and_hash(path: Path) -> float:
    began = time.perf_counter()
    hash_spans([Span(path, 0, path.stat().st_size)], print)
    return time.perf_counter() - began


def in_turns(arms: list[Callable[[], float]], before: Callable[[], object]) -> list[float]:
    """Each arm's median. The arms swap places in each round."""
    seconds: dict[Callable[[], float], list[float]] = {arm: [] for arm in arms}
    for index in range(ROUNDS):
        for arm in arms[:: (-1) ** index]:
            before()
            seconds[arm].append(arm())
    return [statistics.median(times) for times in seconds.values()]


def main() -> int:
    rows = []
    # The temporary folder may be in memory, where no file can be evicted.
    with tempfile.TemporaryDirectory(prefix=".start-", dir=Path(__file__).parent) as name:
        folder = Path(name)
        weights = write_model(folder)
        gigabytes = weights.stat().st_size / 1e9
        start(folder, {})  # the libraries are then in the page cache for both arms
        for case, prepare in {"Cached": read, "From disk": evict}.items():
            before = partial(prepare, weights)
            starts = [partial(start, folder, {}), partial(start, folder, UNHASHED)]
            ours, plain = in_turns([*starts], before)
            alone = [partial(read_and_hash, weights), partial(read, weights)]
            hashed, bare = in_turns([*alone], before)
            rows += [
                Row(f"{case}: a start", ours, "s"),
                Row(f"{case}: a start with no hash", plain, "s"),
                Row(f"{case}: their ratio", ours / plain, at_most=1.1),
                Row(f"{case}: reading and hashing alone", gigabytes / hashed, "GB/s"),
                Row(f"{case}: reading alone", gigabytes / bare, "GB/s"),
            ]
    return report(f"A start with {gigabytes:.2f} GB of weights, median of {ROUNDS}", rows)


if __name__ == "__main__":
    sys.exit(main())

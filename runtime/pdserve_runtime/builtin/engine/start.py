"""The engine's start: load, attach, run the largest step, then serve."""

import signal
import socket
from pathlib import Path

import paddle

from pdserve_runtime.builtin.engine.loop import Engine
from pdserve_runtime.builtin.engine.messages import Sampling, Submit, ToEngine, Warm
from pdserve_runtime.builtin.engine.network import Network
from pdserve_runtime.builtin.engine.runner import Runner
from pdserve_runtime.builtin.engine.scheduler import Limits
from pdserve_runtime.builtin.engine.sequence import Chunk, Sequence
from pdserve_runtime.builtin.launch import Launch, Stage
from pdserve_runtime.cache.attach import attach
from pdserve_runtime.cache.fingerprint import check_loaded
from pdserve_runtime.cache.layout import COMPUTE_DTYPE, blocks_for
from pdserve_runtime.checkpoint.files import invalid
from pdserve_runtime.checkpoint.model import Model
from pdserve_runtime.contract import Device
from pdserve_runtime.errors import FatalError
from pdserve_runtime.process.channel import Channel
from pdserve_runtime.process.progress import OnProgress


def serve(launch: Launch, sock: socket.socket) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Paddle's handler would report a crash
    supervisor: Channel[ToEngine] = Channel(sock, ToEngine)
    config = launch.config
    model = launch.open_model()
    network = load_network(
        model, config.device, lambda share: supervisor.send(Stage(f"loading weights: {share}"))
    )

    supervisor.send(Stage("waiting for the cache"))
    cache = attach(launch.attach_socket, config.startup_timeout_seconds, allocates=True)
    check_loaded(cache.manifest, model, config, network.weight_hashes)
    network.use_cache(cache.arena, cache.manifest.layout)

    supervisor.send(Stage("running its largest step"))
    limits = Limits(
        block_size=config.cache.block_size,
        max_sequences=config.max_sequences,
        prefill_chunk=launch.options.prefill_chunk,
        draft_tokens=launch.draft_tokens,
        mtp=bool(model.mtp_layers),
        prefix_cache=launch.options.prefix_cache,
    )
    runner = Runner(network, limits)
    _run_largest_step(runner, limits, model.max_length)
    _answer_one_prompt(runner, launch.model_folder)
    supervisor.send(Warm())
    Engine(runner, limits, cache, supervisor).run()


def load_network(model: Model, device: Device, report: OnProgress | None = None) -> Network:
    if device == "gpu" and not paddle.is_compiled_with_cuda():
        raise FatalError(
            "NoCudaDevice", "the pod has a GPU, but its Paddle is a CPU build; use the GPU image"
        )
    paddle.set_device(device)
    paddle.set_grad_enabled(False)
    return Network(model, getattr(paddle, COMPUTE_DTYPE[device]), report)


def _run_largest_step(runner: Runner, limits: Limits, max_length: int) -> None:
    """Runs a full prompt chunk beside a full batch with all its drafts, at the longest context.

    Memory that would run out under load then runs out before Ready. No block is held yet, so the
    sequences may share them.
    """
    blocks = list(range(blocks_for(max_length, limits.block_size)))

    def entry(length: int, start: int, count: int) -> tuple[Sequence, Chunk]:
        sequence = Sequence(Submit(0, [0] * length, Sampling(max_tokens=max_length - length)))
        sequence.blocks, sequence.computed = blocks, start
        if sequence.prefilled:
            sequence.drafts = [0] * min(limits.draft_tokens, sequence.remaining - 1)
        return sequence, Chunk(blocks, start, [0] * count + sequence.drafts)

    chunk = min(limits.prefill_chunk, max_length - 1)
    length = max(1, max_length - 2 * (1 + limits.draft_tokens))  # leaves room to draft again
    decoding = [entry(length, length - 1, 1) for _ in range(limits.max_sequences)]
    runner.step([entry(max_length, max_length - 1 - chunk, chunk), *decoding])


def _answer_one_prompt(runner: Runner, folder: Path) -> None:
    """Finite weights can still overflow.

    The largest step cannot show that, since it reads whatever an earlier engine left in the cache.
    """
    sequence = Sequence(Submit(0, [0], Sampling(max_tokens=1)))
    sequence.blocks = [0]
    (result,) = runner.step([(sequence, Chunk(sequence.blocks, 0, [0]))])
    if result.broken:
        raise invalid(folder, "the model computes NaN or infinity for a prompt of one token")

"""Prefill and decode against transformers and llama.cpp, in fp32 on one thread, taking turns."""

import itertools
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks import workload
from benchmarks.peers import LlamaCpp, Transformers, timed
from benchmarks.report import Row, report
from pdserve_runtime.builtin.engine.messages import Sampling, StepReport, Submit
from tests.support.children import Engine
from tests.support.reference import smollm_folder

ROUNDS, STEPS, CONTEXT = 7, 24, 128
TARGETS = {"Prefill of 512": 1.5, "Decode at batch 1": 1.8, "Decode at batch 8": 1.3}


class Ours:
    """The engine's real process, so that scheduling, sampling and messages are timed too."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def prefill(self, prompt: list[int]) -> float:
        return timed(lambda: self._engine.run([prompt], max_tokens=1))

    def decode(self, prompts: list[list[int]], steps: int) -> tuple[float, list[int]]:
        # Prompts finish in different steps, so only steps with the whole batch are timed.
        rules = Sampling(max_tokens=steps + 4)
        for index, prompt in enumerate(prompts):
            self._engine.channel.send(Submit(index, prompt, rules))
        full_steps, tokens, unfinished = [], [], len(prompts)
        while unfinished:
            outputs = self._engine.expect(StepReport).outputs
            if len(outputs) == len(prompts):
                full_steps.append(time.perf_counter())
            tokens += [output.tokens[0].id for output in outputs if output.id == 0]
            unfinished -= sum(output.finish is not None for output in outputs)
        return full_steps[steps] - full_steps[0], tokens[: steps + 1]


def main() -> int:
    long_prompt = next(workload.passages(512))
    prompts = list(itertools.islice(workload.passages(CONTEXT), 8))
    speeds: dict[tuple[str, str], list[float]] = defaultdict(list)
    answers = set()
    with workload.engine() as engine, tempfile.TemporaryDirectory() as scratch:
        contenders = {
            "pdserve": Ours(engine),
            "transformers": Transformers(smollm_folder()),
            "llama.cpp": LlamaCpp(smollm_folder(), Path(scratch)),
        }
        for _ in range(ROUNDS):
            for name, contender in contenders.items():
                speeds["Prefill of 512", name].append(512 / contender.prefill(long_prompt))
            for batch, (name, contender) in itertools.product((1, 8), contenders.items()):
                seconds, tokens = contender.decode(prompts[:batch], STEPS)
                speeds[f"Decode at batch {batch}", name].append(batch * STEPS / seconds)
                answers.add(tuple(tokens))
    assert len(answers) == 1, f"the engines disagree: {answers}"

    rows = []
    for measure, target in TARGETS.items():
        median = {name: statistics.median(speeds[measure, name]) for name in contenders}
        rows += [Row(f"{measure}: {name}", speed, "tokens/s") for name, speed in median.items()]
        ours = median["pdserve"]
        rows.append(Row("  over transformers", ours / median["transformers"], at_least=target))
        rows.append(Row("  over llama.cpp", ours / median["llama.cpp"]))
    return report(f"SmolLM2-135M, median of {ROUNDS}", rows)


if __name__ == "__main__":
    sys.exit(main())

"""A fitted MTP head in the real engine: `python -m benchmarks.mtp HEAD_FOLDER`."""

import itertools
import sys
import time
from pathlib import Path

from benchmarks import workload
from benchmarks.report import Row, report
from tests.support.children import Engine

TOKENS = 64
# The head is fitted on questions that the model makes up, and was never tuned on these.
QUESTIONS = [
    "What makes bread rise?",
    "How do I change a flat bicycle tyre?",
    "Summarise the plot of Hamlet.",
    "Write a short note thanking a neighbour for feeding my cat.",
    "Why are flamingos pink?",
    "Give three tips for sleeping better.",
    "Translate 'good morning, my friend' into Spanish.",
    "Write a function that reverses a string.",
    "Should I learn the piano or the guitar first?",
    "How far is the Moon from the Earth?",
    "My laptop will not turn on. What can I try?",
    "Explain inflation to a child.",
    "Plan a day out in Lisbon.",
    "Compose a four-line poem about winter.",
    "What is the difference between a virus and a bacterium?",
    "If a train covers 120 km in 90 minutes, how fast does it go?",
    "Recommend a board game for six people.",
    "Who painted the ceiling of the Sistine Chapel?",
    "Rewrite this more politely: send me the report now.",
    "Does coffee dehydrate you?",
]


def measure(
    name: str, prompts: list[list[int]], plain: Engine, drafting: Engine, target: float | None
) -> list[Row]:
    seconds = {plain: 0.0, drafting: 0.0}
    proposed = accepted = same = 0
    for prompt in prompts:
        answers = []
        for engine in seconds:
            engine.run([prompt], max_tokens=1)  # the prefix cache takes prefill out of the timing
            start = time.perf_counter()
            answers += engine.tokens(
                [prompt], max_tokens=TOKENS, stop_tokens=workload.tokenizer().end_tokens
            )
            seconds[engine] += time.perf_counter() - start
        same += answers[0] == answers[1]
        proposed += drafting.counted.get("drafts_proposed", 0)
        accepted += drafting.counted.get("drafts_accepted", 0)
    return [
        Row(
            f"{name}: first drafts accepted, of {proposed}", 100 * accepted / proposed, "%", target
        ),
        Row(f"{name}: speed over no speculation", seconds[plain] / seconds[drafting]),
        Row(f"{name}: equal answers, of {len(prompts)}", same),
    ]


def main(head: Path) -> int:
    short = [workload.chat_prompt(question) for question in QUESTIONS]
    texts = (workload.tokenizer().inner.decode(p) for p in workload.passages(480))
    long = [
        workload.chat_prompt(f"{t}\n\nSummarise this.") for t in itertools.islice(texts, 0, 120, 20)
    ]
    speculative = {"method": "mtp", "model": str(head.resolve()), "tokens": 1}
    with (
        workload.engine(options={"threads": 1}) as plain,
        workload.engine(options={"threads": 1}, speculative=speculative) as drafting,
    ):
        rows = measure("Short prompts", short, plain, drafting, target=33)
        rows += measure("Long prompts", long, plain, drafting, target=None)
    return report(f"MTP at batch 1, one draft, greedy, up to {TOKENS} tokens", rows)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))

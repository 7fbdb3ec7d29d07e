"""What each demo applies, and the one request that it makes."""

import json
from dataclasses import dataclass
from pathlib import Path

from pdserve_dev import paths, weights

ROUTE = "/v1/chat/completions"


@dataclass(frozen=True)
class Demo:
    manifest: Path
    question: str = "In one sentence, what is the capital of France known for?"

    @property
    def request(self) -> str:
        messages = [{"role": "user", "content": self.question}]
        body = {"model": weights.MODEL, "messages": messages, "max_tokens": 96, "temperature": 0}
        return json.dumps(body)

    def print_answer(self, response: str) -> None:
        answer = json.loads(response)["choices"][0]["message"]["content"]
        print(f"\nQuestion: {self.question}\nAnswer:   {answer.strip()}\n", flush=True)


QUICKSTART = Demo(paths.REPO / "examples/quickstart.yaml")
WITH_MTP = Demo(paths.REPO / "examples/mtp-fp8.yaml")
WITH_VLLM = Demo(paths.HACK / "vllm-demo.yaml", "What is the capital of France?")

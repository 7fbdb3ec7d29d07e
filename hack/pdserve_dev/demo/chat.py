"""The one request that the demo makes."""

import json

from pdserve_dev import paths, weights

QUICKSTART = paths.REPO / "examples/quickstart.yaml"
WITH_MTP = paths.REPO / "examples/mtp-fp8.yaml"
ROUTE = "/v1/chat/completions"

_QUESTION = "In one sentence, what is the capital of France known for?"

REQUEST = json.dumps(
    {
        "model": weights.MODEL,
        "messages": [{"role": "user", "content": _QUESTION}],
        "max_tokens": 96,
        "temperature": 0,
    }
)


def print_answer(response: str) -> None:
    answer = json.loads(response)["choices"][0]["message"]["content"]
    print(f"\nQuestion: {_QUESTION}\nAnswer:   {answer.strip()}\n", flush=True)

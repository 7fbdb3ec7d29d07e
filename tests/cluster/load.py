"""Clients that stream without pause, and check every answer against transformers."""

import functools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.cluster.cluster import direct_session, wait_for
from tests.cluster.workspace import SERVED_NAME
from tests.support import reference
from tests.support.pods import events

TOKENS = 48
_LEAST_MARGIN = 2e-3  # between the two likeliest tokens, far above fp32's rounding


@functools.cache
def references(models, count=4):
    """Prompts with no near-tie under either set of weights, each with the answer of both."""
    rng, found = np.random.default_rng(0), {}
    while len(found) < count:
        prompt = rng.integers(0, 256, 40).tolist()
        answers = {
            name: reference.greedy(models / name, prompt, TOKENS) for name in ("tiny", "other")
        }
        ranked = [
            np.sort(reference.logprobs(models / name, prompt + answer)[len(prompt) - 1 : -1])
            for name, answer in answers.items()
        ]
        if all((rows[:, -1] - rows[:, -2]).min() > _LEAST_MARGIN for rows in ranked):
            found[tuple(prompt)] = {tuple(answer): name for name, answer in answers.items()}
    return found


def request_body(prompt):
    body = {"model": SERVED_NAME, "prompt": prompt, "max_tokens": TOKENS, "temperature": 0}
    return body | {"stream": True, "return_token_ids": True}


class Load:
    """As a context manager, it fails on the way out if any request did."""

    def __init__(self, space, models, clients=2):
        self._url, self._references = f"{space.url()}/v1/completions", references(models)
        self._stop, self._pool = threading.Event(), ThreadPoolExecutor(clients)
        self.answers = Counter()  # by the name of the weights that gave them
        self._clients = [self._pool.submit(self._client, index) for index in range(clients)]

    def __enter__(self):
        self.wait_for_more()
        return self

    def __exit__(self, failed, *_):
        try:
            if not failed:
                self.wait_for_more()
        finally:
            self._stop.set()
            for client in self._clients:
                client.result()

    def wait_for_more(self, count=4):
        goal = self.answers.total() + count

        def reached():
            for client in filter(lambda client: client.done(), self._clients):
                client.result()
            return self.answers.total() >= goal

        wait_for("more answers", reached)

    def _client(self, index):
        kept_alive = direct_session()
        while not self._stop.is_set():
            for prompt, answers in self._references.items():
                body = request_body(prompt)
                session = kept_alive if index % 2 else direct_session()
                chunks = list(events(session.post(self._url, json=body, timeout=60)))
                assert all("error" not in chunk for chunk in chunks), chunks[-1]
                tokens = tuple(t for chunk in chunks for t in chunk["choices"][0]["token_ids"])
                assert tokens in answers, f"{tokens} is the answer of neither set of weights"
                self.answers[answers[tokens]] += 1

"""Streaming clients that sort each request into right, wrong, failed or hung."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import requests

from tests.cluster.cluster import direct_session, wait_for
from tests.cluster.load import references, request_body
from tests.support.pods import events

PROMPTS = 24  # more than a cache holds, so that blocks change hands
_HANG_SECONDS = 90


class Clients:
    def __init__(self, models, seed, steady_url, service_url):
        """No fault aims at the router of `steady_url`. The Service leads to the other one too."""
        self.answers = {
            prompt: next(tokens for tokens, name in known.items() if name == "tiny")
            for prompt, known in references(models, PROMPTS).items()
        }
        self.outcomes, self.problems = Counter(), []
        self.router_faults = 0  # odd while a router fault is under way
        self._lock, self._in_flight = threading.Lock(), 0
        self._paused, self._stop = False, threading.Event()
        urls = [(steady_url, False), (steady_url, False), (service_url, True)]
        self._pool = ThreadPoolExecutor(len(urls))
        self._jobs = [
            self._pool.submit(self._client, random.Random(f"{seed}/{index}"), *url)
            for index, url in enumerate(urls)
        ]

    def close(self):
        self._stop.set()
        for job in self._jobs:
            job.result()

    def wait_for_more(self, count):
        goal = self.outcomes.total() + count
        wait_for("more answers", lambda: self.outcomes.total() >= goal, 2 * _HANG_SECONDS)

    @contextmanager
    def paused(self):
        self._paused = True
        try:
            wait_for("requests to end", lambda: not self._in_flight, 2 * _HANG_SECONDS)
            yield
        finally:
            self._paused = False

    def _client(self, rng, url, exposed):
        # The pauses leave the cores some time to start pods.
        while not self._stop.wait(rng.uniform(0, 0.4)):
            with self._lock:
                if self._paused:
                    continue
                self._in_flight += 1
            before = self.router_faults
            outcome, detail = self._ask(url, rng.choice(list(self.answers)))
            lost_router = exposed and (before % 2 or before != self.router_faults)
            with self._lock:
                self._in_flight -= 1
                if outcome == "failed" and lost_router:
                    outcome = "lost with their router"
                elif outcome != "right":
                    self.problems.append(f"{outcome} at {url}: {detail}")
                self.outcomes[outcome] += 1

    def _ask(self, url, prompt):
        tokens, expected, failure = (), self.answers[prompt], None
        try:
            with direct_session() as http:
                options = {"json": request_body(prompt), "timeout": (5, _HANG_SECONDS)}
                for chunk in events(http.post(f"{url}/v1/completions", stream=True, **options)):
                    assert "error" not in chunk, chunk
                    tokens += tuple(chunk["choices"][0]["token_ids"])
        except (AssertionError, ValueError, requests.RequestException) as error:
            failure = repr(error)
        if tokens != (expected[: len(tokens)] if failure else expected):
            return "wrong", f"{tokens} for {expected}"
        if failure:
            return "hung" if "Read timed out" in failure else "failed", failure
        return "right", None

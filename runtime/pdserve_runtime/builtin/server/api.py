"""The completion routes of a model pod."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial

import msgspec
from aiohttp import web

from pdserve_runtime.builtin.server.choices import run_choices
from pdserve_runtime.builtin.server.engine_link import EngineLink
from pdserve_runtime.builtin.server.handoff import read_handoff
from pdserve_runtime.builtin.server.job import Job, Served, make_job, resume_job
from pdserve_runtime.builtin.server.limits import Admission, Backlog
from pdserve_runtime.builtin.server.requests import (
    AnyRequest,
    ChatRequest,
    CompletionRequest,
    parse_request,
)
from pdserve_runtime.builtin.server.responses import Answer
from pdserve_runtime.builtin.server.streaming import stream
from pdserve_runtime.builtin.server.timings import Timings
from pdserve_runtime.web import resume
from pdserve_runtime.web.bodies import json_body
from pdserve_runtime.web.errors import HttpError, check_incarnation, not_ready
from pdserve_runtime.web.handoff import LEASES_ROUTE
from pdserve_runtime.web.service import models_route, unknown_model


class Api:
    def __init__(
        self, served_name: str, capacity: int, backlog_bytes: int, timings: Timings
    ) -> None:
        self._admission, self._backlog = Admission(capacity), Backlog(backlog_bytes)
        self._name, self._timings = served_name, timings
        self.incarnation = ""
        self._tokenizing = ThreadPoolExecutor(2, "tokenize")  # few threads, to bound memory
        self._backend: tuple[Served, EngineLink] | None = None

    def open(self, served: Served, link: EngineLink) -> None:
        self._backend = served, link

    def close(self) -> None:
        self._backend = None

    def routes(self) -> list[web.RouteDef]:
        return [
            models_route(lambda: [self._name]),
            web.post("/v1/chat/completions", partial(self._complete, ChatRequest)),
            web.post("/v1/completions", partial(self._complete, CompletionRequest)),
            web.delete(f"{LEASES_ROUTE}/{{name}}", self._release),
        ]

    async def _release(self, http: web.Request) -> web.Response:
        if self._backend:
            self._backend[1].release(http.match_info["name"])
        return web.Response(status=204)

    async def _complete(self, kind: type[AnyRequest], http: web.Request) -> web.StreamResponse:
        arrived = time.monotonic()
        body = json_body(http)
        check_incarnation(http, self.incarnation)
        if body.get("model") not in (None, "", self._name):
            raise unknown_model(body["model"], [self._name])
        if self._backend is None:
            raise not_ready()
        served, link = self._backend
        handoff = read_handoff(body)

        def prepare() -> Job:
            request = parse_request(body, kind, served.defaults.sampling)
            job = make_job(request, handoff, served, self._name)
            begun = resume.read_resume(body)
            return resume_job(job, *begun, served) if begun else job

        # A 429 leaves the lease alone, since the router may take it to another pod.
        with self._admission.place(promised=resume.RESUME_FIELD in body) as resize:
            try:
                job = await asyncio.get_running_loop().run_in_executor(self._tokenizing, prepare)
            except (HttpError, asyncio.CancelledError):
                if handoff.ticket:
                    link.decline(handoff.ticket)
                raise
            resize(len(job.unfinished))
            return await self._answer(http, job, served, link, arrived)

    async def _answer(
        self, http: web.Request, job: Job, served: Served, link: EngineLink, arrived: float
    ) -> web.StreamResponse:
        answer = Answer(job, served.tokenizer)
        with self._backlog.account() as hold:
            choices = run_choices(job, link, served.tokenizer, hold)
            async with aclosing(self._timings.timed(choices, arrived)) as deltas:
                if job.request.stream:
                    return await stream(http, job, answer, deltas)
                async for delta in deltas:
                    answer.collect(delta)
        return web.json_response(body=msgspec.json.encode(answer.whole()))

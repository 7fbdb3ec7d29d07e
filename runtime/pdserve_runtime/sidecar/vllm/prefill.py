"""The prefill leg: has vLLM compute a prompt and hold its KV, and grants a lease on that."""

import time

import msgspec
from aiohttp import web

from pdserve_runtime.sidecar.engine_api import EngineApi
from pdserve_runtime.sidecar.leases import Grant, Leases
from pdserve_runtime.sidecar.vllm.answers import Answer, Timings
from pdserve_runtime.sidecar.vllm.fields import can_hand_off
from pdserve_runtime.web.bodies import Json
from pdserve_runtime.web.errors import HttpError
from pdserve_runtime.web.handoff import TRANSFER_FIELD, TransferParams

# vLLM would refuse these beside max_tokens 1 and a whole answer.
_DECODES_FIELDS = ("max_completion_tokens", "min_tokens", "stream_options")
_ONE_TOKEN = {"max_tokens": 1, "stream": False, "return_token_ids": True}


class Prefill:
    def __init__(self, api: EngineApi, leases: Leases, lease_seconds: float) -> None:
        self._api, self._leases, self._lease_seconds = api, leases, lease_seconds

    async def lease(self, path: str, body: Json, name: str | None, digest: str) -> web.Response:
        """Answers with a ticket, or with none for a request that decode must serve alone."""
        if not can_hand_off(body):
            return _ticket(None)
        leg = {field: value for field, value in body.items() if field not in _DECODES_FIELDS}
        leg |= _ONE_TOKEN | {
            TRANSFER_FIELD: body.get(TRANSFER_FIELD, {}) | {"do_remote_decode": True}
        }
        sent = time.monotonic()
        async with self._api.post(path, leg) as response:
            data = await response.read()
        if response.status != 200:
            return web.json_response(body=data, status=response.status)
        answer = self._api.read(data, Answer)
        if not (answer.kv_transfer_params and answer.prompt):
            raise HttpError(502, "vLLM ended the prefill, and holds no KV for it")
        # The lease began with vLLM's one token, which came at least this long after the request.
        timings = answer.metrics or Timings()
        worked = ((timings.queue_time_ms or 0) + (timings.time_to_first_token_ms or 0)) / 1000
        grant = Grant(answer.kv_transfer_params, answer.prompt)
        return _ticket(self._leases.grant(name, grant, digest, sent + worked + self._lease_seconds))


def _ticket(ticket: TransferParams | None) -> web.Response:
    return web.json_response(body=msgspec.json.encode({TRANSFER_FIELD: ticket}))

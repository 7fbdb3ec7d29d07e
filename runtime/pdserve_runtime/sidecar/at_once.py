"""Sends the canary's request to both pods together, as a router would."""

import asyncio

from pdserve_runtime.sidecar.canary import CanaryError, Side
from pdserve_runtime.web.at_once import pair_fields, reschedule_error
from pdserve_runtime.web.bodies import Json


async def cross_at_once(prefill: Side, decode: Side, body: Json) -> bytes:
    if not (prefill.cache.push_address and decode.cache.push_address):
        raise CanaryError("one of them takes no pushed KV")
    body = body | pair_fields(prefill.cache.push_address, decode.cache.push_address)
    legs = [asyncio.create_task(_leg(side, body)) for side in (prefill, decode)]
    try:
        _, answer = await asyncio.gather(*legs)
        return answer
    finally:  # decode would wait for ever for the push of a prefill that has failed
        for leg in legs:
            leg.cancel()


async def _leg(side: Side, body: Json) -> bytes:
    answer = await side.complete(body)
    if reschedule_error(answer):
        raise CanaryError(f"{side.role} gave the request back (pd_reschedule)")
    return answer

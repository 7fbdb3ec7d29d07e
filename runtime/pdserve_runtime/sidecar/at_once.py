"""The canary of an engine whose decode pod cannot compute a prompt, and so can be sent no decoy.

One short request goes to both pods together, as from a router. No token is compared.
"""

import asyncio
from contextlib import suppress

import msgspec

from pdserve_runtime.sidecar.canary import CanaryError, Side
from pdserve_runtime.web.at_once import pair_fields, reschedule_error
from pdserve_runtime.web.bodies import Json

_PROMPT = "1, 2,"  # with the answer, it fits the shortest model.maxLength
_TOKENS = 3  # prefill samples the first, so decode must compute some itself


async def cross_at_once(prefill: Side, decode: Side, model: str) -> None:
    if not (prefill.cache.push_address and decode.cache.push_address):
        raise CanaryError("one of them takes no pushed KV")
    body = {"model": model, "prompt": _PROMPT, "min_tokens": _TOKENS, "max_tokens": _TOKENS}
    body |= pair_fields(prefill.cache.push_address, decode.cache.push_address)
    legs = [asyncio.create_task(_leg(side, body)) for side in (prefill, decode)]
    try:
        _, answer = await asyncio.gather(*legs)
    finally:  # decode would wait for ever for the push of a prefill that has failed
        for leg in legs:
            leg.cancel()
    if (tokens := _tokens_in(answer)) < _TOKENS:
        raise CanaryError(f"decode answered with {tokens} of {_TOKENS} tokens")


async def _leg(side: Side, body: Json) -> bytes:
    answer = await side.complete(body)
    if reschedule_error(answer):
        raise CanaryError(f"{side.role} gave the request back (pd_reschedule)")
    return answer


def _tokens_in(answer: bytes) -> int:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        match msgspec.json.decode(answer):
            case {"usage": {"completion_tokens": int(tokens)}}:
                return tokens
    return 0

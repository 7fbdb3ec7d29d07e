"""How the operator has a prefill and a decode pod prove that KV crosses between them.

Our own engine moves one block and compares it. A stock engine answers one real request.
"""

from typing import Annotated

from pydantic import Field

from pdserve_runtime.contract.base import Message

CANARY_OFFER_ROUTE = "/canary/offer"  # POST to prefill; the answer is a CanaryOffer
CANARY_PULL_ROUTE = "/canary/pull"  # POST that offer to decode; the answer is a CanaryResult
CANARY_SECONDS = 20  # the longest that a pod takes to answer either route

Word = Annotated[str, Field(max_length=64)]


class CanaryOffer(Message):
    host: Annotated[str, Field(pattern=r"^[0-9A-Fa-f.:]{2,45}$")]
    port: Annotated[int, Field(ge=1, le=65535)]
    incarnation: Word
    lease: Word  # empty from a stock engine, which holds nothing until the request comes


class CanaryResult(Message):
    incarnation: str  # names the cache of the pod that pulled
    error: str | None = None
    unchecked: str | None = None  # why a canary that did not fail has proved nothing of the KV

"""How the operator has one block moved from a prefill pod to a decode pod, and checked."""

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
    lease: Word


class CanaryResult(Message):
    incarnation: str  # names the cache of the pod that pulled
    error: str | None = None

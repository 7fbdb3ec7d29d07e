"""FastDeploy's dispatch: both pods get the request at once, and prefill pushes the KV.

Decode only waits for that push, and would wait for ever. So whatever fails prefill ends decode.
"""

import asyncio
import logging
import uuid

from aiohttp import web

from pdserve_runtime.contract import PushAddress
from pdserve_runtime.router.dispatch.streams import PlainEvents, reschedule_error
from pdserve_runtime.router.legs import Json, LegError, LostError
from pdserve_runtime.router.pairing import Route
from pdserve_runtime.router.pods import Pod
from pdserve_runtime.router.request import RoutedRequest
from pdserve_runtime.web.errors import HttpError
from pdserve_runtime.web.handoff import PAIR_FIELD
from pdserve_runtime.web.sse import EVENT_STREAM

PUSH_FIELDS = (PAIR_FIELD, "request_id", "metadata")  # the last can set any internal field

log = logging.getLogger(__name__)


class AtOnceDispatch:
    def __init__(self, routed: RoutedRequest) -> None:
        self._routed = routed
        self._prefill_failed = False

    def reusable_route(self) -> None:
        return None

    def close(self) -> None:
        pass

    async def attempt(self, route: Route) -> web.StreamResponse | None:
        routed, pod = self._routed, route.prefill
        assert pod is not None
        if self._prefill_failed:
            self._prefill_failed = False
            routed.count("prefill_retries", f"trying prefill pod {pod.address}")
        body = routed.body | _dispatch_fields(pod, route.decode)
        log.info("FastDeploy knows it as %s", body["request_id"])
        prefill = asyncio.create_task(self._prefill(pod, pod.incarnation, body))
        decode = asyncio.create_task(self._decode(route.decode, route.decode.incarnation, body))
        try:
            with pod.busy():
                await asyncio.wait([prefill, decode], return_when=asyncio.FIRST_COMPLETED)
            # Decode's first token proves that the KV arrived, whatever becomes of prefill.
            if not (decode.done() or routed.reply.begun):
                try:
                    if refusal := prefill.result():
                        return refusal
                except LegError as failure:
                    routed.log(f"lost prefill pod {pod.address}: {failure}")
                    self._prefill_failed = True
                    if failure.error.status == 500:  # its own word, also for a full decode pod
                        routed.retries.pair_failed((pod, route.decode), routed.allowed(), failure)
                    else:
                        routed.retries.prefill_failed(pod, failure)
                    return None
            return await decode
        finally:
            for leg in (prefill, decode):
                leg.cancel()
            await asyncio.gather(prefill, decode, return_exceptions=True)

    async def _prefill(self, pod: Pod, incarnation: str, body: Json) -> web.Response | None:
        """Returns the answer to a bad request."""
        async with self._routed.post(pod, incarnation, body) as answer:
            if answer.status != 200:
                return await self._routed.reply.whole(answer)
            data = await answer.read()
        if answer.content_type == EVENT_STREAM:
            events = PlainEvents()
            events.take(data)
            if not events.complete:
                raise LostError(events.why_incomplete())
        elif error := reschedule_error(data):
            raise LostError(error)
        return None

    async def _decode(self, pod: Pod, incarnation: str, body: Json) -> web.StreamResponse:
        reply, events = self._routed.reply, PlainEvents()
        try:
            async with self._routed.post(pod, incarnation, body) as answer:
                streams = answer.content_type == EVENT_STREAM
                if not streams and (error := reschedule_error(await answer.read())):
                    raise LostError(error)
                return await reply.relay(answer, events)
        except LegError as failure:
            if events.complete:
                return await reply.end()
            if reply.begun:
                message = f"{failure}; a stream of the fastdeploy engine cannot be carried on"
                raise HttpError(502, message, code="stream_lost") from failure
            raise


def _dispatch_fields(prefill: Pod, decode: Pod) -> Json:
    """As FastDeploy's own router writes them, numbers in strings included."""
    source, target = _address(prefill), _address(decode)
    ranks = len(target.rdma_ports)
    return {
        "model": decode.served_name,
        # New for each attempt, so that what is left of the last cannot be taken for this one.
        "request_id": str(uuid.uuid4()),
        PAIR_FIELD: {
            "prefill_ip": source.host,
            "decode_ip": target.host,
            "prefill_connector_port": str(source.connector_port),
            "decode_connector_port": str(target.connector_port),
            "decode_device_ids": [str(rank) for rank in range(ranks)],
            "decode_rdma_ports": [str(port) for port in target.rdma_ports],
            "decode_tp_size": ranks,
            "transfer_protocol": "rdma",
        },
    }


def _address(pod: Pod) -> PushAddress:
    assert pod.status and pod.status.cache and pod.status.cache.push_address
    return pod.status.cache.push_address

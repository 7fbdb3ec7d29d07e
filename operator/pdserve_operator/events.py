"""Events on a PDDeployment, for `kubectl describe`."""

import logging

from pdserve_operator.kube import FIELD_MANAGER, ApiError, Kube, timestamp
from pdserve_operator.objects import Object, name_of, uid_of

log = logging.getLogger(__name__)


async def record(
    kube: Kube, parent: Object, reason: str, message: str, *, warning: bool = False
) -> None:
    namespace, name, now = parent["metadata"]["namespace"], name_of(parent), timestamp()
    level = logging.WARNING if warning else logging.INFO
    log.log(level, "%s/%s: %s: %s", namespace, name, reason, message)
    event = {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{name}-", "namespace": namespace},
        "involvedObject": {
            "apiVersion": parent["apiVersion"],
            "kind": parent["kind"],
            "namespace": namespace,
            "name": name,
            "uid": uid_of(parent),
        },
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message,
        "source": {"component": FIELD_MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        await kube.create(event)
    except ApiError as error:  # an event is not worth failing the work that it reports
        log.warning("%s/%s: cannot record the event: %s", namespace, name, error)

"""kopf, used for watching alone: each event puts a deployment's key on the queue.

Its change handlers, timers and daemons would add annotations and a finalizer to what they watch.
"""

from collections.abc import Callable
from typing import Any

import kopf

from pdserve_operator.api.names import DEPLOYMENT_LABEL, GROUP, KIND
from pdserve_operator.kube import REQUEST_TIMEOUT_SECONDS, RESOURCES
from pdserve_operator.objects import Key

_CHILD_KINDS = ("ReplicaSet", "Pod", "Service", "ServiceAccount", "Role", "RoleBinding")
_WATCH_SECONDS = 300


async def watch(
    enqueue: Callable[[Key], None], *, on_stop: Callable[[], None], health_port: int
) -> None:
    """Runs until SIGTERM or SIGINT. `on_stop` should end our tasks, or kopf waits 5 s for them."""
    registry, settings = kopf.OperatorRegistry(), _settings()

    async def parent_changed(event: kopf.RawEvent, **_: Any) -> None:
        metadata, status = event["object"]["metadata"], event["object"].get("status", {})
        # Our own status write is no news. Deletion, like an edit, raises the generation.
        seen = status.get("observedGeneration") == metadata.get("generation")
        if not (seen and event["type"] == "MODIFIED"):
            enqueue(Key(metadata["namespace"], metadata["name"]))

    async def child_changed(event: kopf.RawEvent, **_: Any) -> None:
        metadata = event["object"]["metadata"]
        if name := metadata.get("labels", {}).get(DEPLOYMENT_LABEL):
            enqueue(Key(metadata["namespace"], name))

    async def stopping(**_: Any) -> None:
        on_stop()

    kopf.on.cleanup(registry=registry)(stopping)
    kopf.on.login(registry=registry)(kopf.login_via_client)
    kopf.on.event(*RESOURCES[KIND], registry=registry)(parent_changed)
    for kind in _CHILD_KINDS:
        kopf.on.event(*RESOURCES[kind], registry=registry, id=kind)(child_changed)
        # Filter in the API server, or every pod of the cluster would stream through here.
        settings.watching.label_selectors[RESOURCES[kind]] = DEPLOYMENT_LABEL

    await kopf.operator(
        registry=registry,
        settings=settings,
        clusterwide=True,
        standalone=True,
        liveness_endpoint=f"http://0.0.0.0:{health_port}/healthz",
    )


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # it needs rights on CRDs and namespaces
    settings.posting.enabled = False
    # kopf strips its own finalizer from what it watches, which would undo other kopf operators.
    settings.persistence.finalizer = f"{GROUP}/unused"
    settings.networking.connect_timeout = REQUEST_TIMEOUT_SECONDS
    settings.watching.connect_timeout = REQUEST_TIMEOUT_SECONDS
    settings.watching.server_timeout = _WATCH_SECONDS
    settings.watching.client_timeout = _WATCH_SECONDS + REQUEST_TIMEOUT_SECONDS
    return settings

"""kopf, used for watching alone.

Its change handlers, timers and daemons would add annotations and a finalizer to what they watch.
"""

from collections.abc import Callable
from typing import Any, Protocol

import kopf

from pdserve_operator.api.names import DEPLOYMENT_LABEL, GROUP
from pdserve_operator.kube import REQUEST_TIMEOUT_SECONDS, RESOURCES
from pdserve_operator.objects import Object
from pdserve_operator.store import CHILD_KINDS, KINDS

_WATCH_SECONDS = 300


class Listener(Protocol):
    def __call__(self, obj: Object, *, deleted: bool) -> None: ...


async def watch(hear: Listener, namespace: str | None, *, on_stop: Callable[[], None]) -> None:
    """Runs until SIGTERM or SIGINT. `on_stop` should end our tasks, or kopf waits 5 s for them."""
    registry, settings = kopf.OperatorRegistry(), _settings()

    async def changed(event: kopf.RawEvent, **_: Any) -> None:
        hear(dict(event["object"]), deleted=event["type"] == "DELETED")

    async def stopping(**_: Any) -> None:
        on_stop()

    kopf.on.cleanup(registry=registry)(stopping)
    kopf.on.login(registry=registry)(kopf.login_via_client)
    for kind in KINDS:
        kopf.on.event(*RESOURCES[kind], registry=registry, id=kind)(changed)
    for kind in CHILD_KINDS:
        # Filter in the API server, or every pod of the cluster would stream through here.
        settings.watching.label_selectors[RESOURCES[kind]] = DEPLOYMENT_LABEL

    await kopf.operator(
        registry=registry,
        settings=settings,
        clusterwide=namespace is None,
        namespaces=[namespace] if namespace else [],
        standalone=True,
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

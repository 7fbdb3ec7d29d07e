"""Reads what `pdserve status` shows, all of it through the API server."""

import http.client
import json
import queue
import threading
import time
from contextlib import suppress
from typing import Any

import urllib3
from kubernetes import client, config
from kubernetes.stream import portforward

from pdserve_operator.api.names import DEPLOYMENT_LABEL, FETCH_CONTAINER, KIND
from pdserve_operator.kube import kubeconfig
from pdserve_operator.kube.client import ApiError, resource_path, server_message
from pdserve_operator.objects import Object, name_of, uid_of
from pdserve_runtime.contract import HTTP_PORT, PodStatus

_SECONDS = 10
_TUNNELS = 16


class Cluster:
    def __init__(self, files: str | None, context: str | None) -> None:
        self._settings = client.Configuration()
        try:
            loader = kubeconfig.loader(files, context)
            loader.load_and_set(self._settings)
        except config.ConfigException as error:
            raise ApiError(None, f"no credentials for a cluster: {error}") from error
        self.namespace: str = loader.current_context["context"].get("namespace", "default")
        self._settings.retries = 0
        self._api = client.ApiClient(self._settings)

    def deployments(self, namespace: str | None, name: str | None) -> list[Object]:
        found = self._list(KIND, namespace, fieldSelector=name and f"metadata.name={name}")
        if name and not found:
            raise ApiError(404, f"no {KIND} {name} in {namespace or 'any namespace'}")
        return found

    def pods(self, namespace: str | None, name: str | None) -> list[Object]:
        selector = f"{DEPLOYMENT_LABEL}={name}" if name else DEPLOYMENT_LABEL
        return self._list("Pod", namespace, labelSelector=selector)

    def download_progress(self, pod: Object) -> str | None:
        """The last log line of the init container that downloads, which has no port to ask."""
        path = resource_path("Pod", pod["metadata"]["namespace"], name_of(pod), "log")
        with suppress(ApiError, KeyError, TypeError, ValueError):
            return str(self._get(path, container=FETCH_CONTAINER, tailLines=1)["message"])
        return None

    def statuses(self, pods: list[Object]) -> dict[str, PodStatus | str]:
        """What each pod says of itself, or why it could not be asked, by the pod's uid."""
        found: dict[str, PodStatus | str] = {}
        waiting: queue.SimpleQueue[Object] = queue.SimpleQueue()
        for pod in pods:
            waiting.put(pod)

        def work() -> None:
            with suppress(queue.Empty):
                while pod := waiting.get_nowait():
                    found[uid_of(pod)] = self._status(pod)

        # Opening a tunnel has no deadline, and a thread pool would wait at exit for one that hangs.
        workers = [threading.Thread(target=work, daemon=True) for _ in pods[:_TUNNELS]]
        deadline = time.monotonic() + _SECONDS + len(pods) / _TUNNELS
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
        return {uid_of(pod): found.get(uid_of(pod), "no answer in time") for pod in pods}

    def _status(self, pod: Object) -> PodStatus | str:
        """Asks by port-forward, since the NetworkPolicy would stop the API server's proxy."""
        api = client.CoreV1Api(
            client.ApiClient(self._settings)
        )  # a tunnel alters the client it gets
        place = name_of(pod), pod["metadata"]["namespace"]
        link = http.client.HTTPConnection("localhost")
        try:
            tunnel = portforward(
                api.connect_get_namespaced_pod_portforward, *place, ports=str(HTTP_PORT)
            )
            link.sock = tunnel.socket(HTTP_PORT)
            link.sock.settimeout(_SECONDS)
            link.request("GET", "/status")
            return PodStatus.model_validate_json(link.getresponse().read())
        except client.ApiException as error:
            refused = "403" in str(error.reason)
            return "you may not port-forward to pods" if refused else str(error.reason)[:200]
        except (OSError, ValueError, http.client.HTTPException):
            return "the supervisor does not answer"
        finally:
            link.close()

    def _list(self, kind: str, namespace: str | None, **query: object) -> list[Object]:
        return list(self._get(resource_path(kind, namespace), **query)["items"])

    def _get(self, path: str, **query: object) -> Any:
        given = [(name, value) for name, value in query.items() if value]
        request = self._api.param_serialize(
            "GET", path, query_params=given, auth_settings=["BearerToken"]
        )
        try:
            answer = self._api.call_api(*request, _request_timeout=_SECONDS)
            body = answer.read()
        except (urllib3.exceptions.HTTPError, client.ApiException) as error:
            raise ApiError(None, f"cannot reach {self._settings.host}: {error}") from error
        if answer.status != 200:
            hint = "; is the chart installed?" if answer.status == 404 else ""
            raise ApiError(answer.status, server_message(body, str(answer.status)) + hint)
        return json.loads(body)

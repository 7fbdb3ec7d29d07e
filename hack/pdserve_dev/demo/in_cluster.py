"""The demo on the cluster. It calls pods through the API server, since it may not reach them."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pdserve_dev import paths, release
from pdserve_dev.cluster import Cluster
from pdserve_dev.demo import chat
from pdserve_dev.errors import ToolError, uninterrupted
from pdserve_dev.progress import say, step, wait_for
from pdserve_operator.api import names
from pdserve_runtime.contract import Counters, PodStatus

_NAME = "chat"
_PORT = 8000
_API = "/api/v1/namespaces/default"
_START_SECONDS = 600

_Object = dict[str, Any]


def run(cluster: Cluster, manifest: Path) -> None:
    resource = f"pddeployment/{_NAME}"
    existed = cluster.kubectl("get", resource, "--ignore-not-found")
    try:
        with step(f"Applying {manifest.relative_to(paths.REPO)}, and following its pods"):
            cluster.kubectl("apply", f"--filename={manifest}")
            _follow_start(cluster)
        print(f"\n{cluster.kubectl('get', resource)}", flush=True)
        _ask(cluster)
    except ToolError:
        release.describe_pods(cluster, "--namespace=default")
        raise
    finally:
        if not existed:
            with uninterrupted():
                say(f"Deleting {resource}")
                cluster.kubectl("delete", resource, "--ignore-not-found")


def _follow_start(cluster: Cluster) -> None:
    """Print each change of a pod's gates, until every role has its pods."""
    start = time.monotonic()
    shown: dict[str, str] = {}

    def finished() -> bool:
        # Read the resource before its pods, so that the last lines printed show the final state.
        resource = json.loads(cluster.kubectl("get", "pddeployment", _NAME, "--output=json"))
        for name, pod in _pods(cluster).items():
            if shown.get(name) != (gates := _describe_gates(pod)):
                shown[name] = gates
                print(f"    {time.monotonic() - start:5.1f} s  {name:<34} {gates}", flush=True)
        conditions = _conditions(resource)
        observed = {c.get("observedGeneration") for c in conditions.values()}
        if observed != {resource["metadata"]["generation"]}:
            return False
        if conditions["Degraded"]["status"] == "True":
            raise ToolError(f"{_NAME} is degraded: {conditions['Degraded']['message']}")
        # Ready alone would not do: a decode pod can serve before its prefill pod is there.
        states = (conditions["Ready"]["status"], conditions["Progressing"]["status"])
        return states == ("True", "False")

    wait_for(f"every pod of {_NAME} to be Ready", finished, seconds=_START_SECONDS, every=0.5)


def _describe_gates(pod: _Object) -> str:
    conditions = _conditions(pod)
    gates = [gate["conditionType"] for gate in pod["spec"].get("readinessGates", [])]
    return "  ".join(
        f"{kind}={conditions[kind]['status'] if kind in conditions else 'False'}"
        for kind in (*gates, "Ready")
    )


def _ask(cluster: Cluster) -> None:
    say(f"POST {chat.ROUTE} to the Service {_NAME}")
    before = _counters(cluster)
    service = f"{_API}/services/{_NAME}:{_PORT}/proxy"

    def router_knows_every_pod() -> bool:
        with suppress(ToolError):  # the Service may lag behind the router's readiness
            return cluster.kubectl("get", f"--raw={service}/readyz").split()[-1] == str(len(before))
        return False

    wait_for("the router to know every pod", router_knows_every_pod, seconds=60)
    url = service + chat.ROUTE
    chat.print_answer(cluster.kubectl("create", f"--raw={url}", "--filename=-", stdin=chat.REQUEST))
    pulled = False
    for name, now in sorted(_counters(cluster).items(), key=lambda item: item[1].pulls_done):
        then = before.get(name, Counters())
        if now.leases_granted > then.leases_granted:
            computed = now.prompt_tokens_computed - then.prompt_tokens_computed
            print(f"Prefilled by {name}: computed {computed} prompt tokens")
        if now.pulls_done > then.pulls_done:
            pulled = True
            print(
                f"Decoded by   {name}: pulled the KV of "
                f"{now.prompt_tokens_pulled - then.prompt_tokens_pulled} tokens "
                f"({(now.bytes_pulled - then.bytes_pulled) / 1000:.0f} kB), "
                f"generated {now.generated_tokens - then.generated_tokens}"
            )
        if proposed := now.drafts_proposed - then.drafts_proposed:
            print(f"Drafts accepted: {now.drafts_accepted - then.drafts_accepted} of {proposed}")
    print(flush=True)
    if not pulled:
        raise ToolError("the decode pod computed the prompt itself, instead of pulling its KV")


def _counters(cluster: Cluster) -> dict[str, Counters]:
    def read(name: str) -> Counters:
        status = cluster.kubectl("get", f"--raw={_API}/pods/{name}:{_PORT}/proxy/status")
        return PodStatus.model_validate_json(status).counters

    return {
        name: read(name)
        for name, pod in _pods(cluster).items()
        if pod["metadata"]["labels"][names.ROLE_LABEL] in names.MODEL_ROLES
    }


def _pods(cluster: Cluster) -> dict[str, _Object]:
    selector = f"--selector={names.DEPLOYMENT_LABEL}={_NAME}"
    pods = json.loads(cluster.kubectl("get", "pods", selector, "--output=json"))["items"]
    return {p["metadata"]["name"]: p for p in pods if "deletionTimestamp" not in p["metadata"]}


def _conditions(resource: _Object) -> dict[str, _Object]:
    return {c["type"]: c for c in resource.get("status", {}).get("conditions", [])}

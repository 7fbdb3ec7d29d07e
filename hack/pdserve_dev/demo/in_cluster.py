"""The demo on the cluster. It calls pods through the API server, since it may not reach them."""

import json
import time
from contextlib import suppress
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
_PodCounters = dict[str, Counters]


def run(cluster: Cluster, demo: chat.Demo) -> None:
    resource = f"pddeployment/{_NAME}"
    existed = cluster.kubectl("get", resource, "--ignore-not-found")
    try:
        with step(f"Applying {demo.manifest.relative_to(paths.REPO)}, and following its pods"):
            cluster.kubectl("apply", f"--filename={demo.manifest}")
            _follow_start(cluster)
        print(f"\n{cluster.kubectl('get', resource)}", flush=True)
        _ask(cluster, demo)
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
    conditions, words = _conditions(pod), []
    for gate in pod["spec"].get("readinessGates", []):
        found = conditions.get(kind := gate["conditionType"])
        words.append(f"{kind}={found['status']} ({found['reason']})" if found else f"{kind}=False")
    return "  ".join([*words, f"Ready={conditions.get('Ready', {}).get('status', 'False')}"])


def _ask(cluster: Cluster, demo: chat.Demo) -> None:
    say(f"POST {chat.ROUTE} to the Service {_NAME}")
    before = _counters(cluster)
    service = f"{_API}/services/{_NAME}:{_PORT}/proxy"

    def router_knows_every_pod() -> bool:
        with suppress(ToolError):  # the Service may lag behind the router's readiness
            return cluster.kubectl("get", f"--raw={service}/readyz").split()[-1] == str(len(before))
        return False

    wait_for("the router to know every pod", router_knows_every_pod, seconds=60)
    url = service + chat.ROUTE
    response = cluster.kubectl("create", f"--raw={url}", "--filename=-", stdin=demo.request)
    demo.print_answer(response)
    _print_work(before, _counters_after(cluster, before, json.loads(response)["usage"]))


def _counters_after(cluster: Cluster, before: _PodCounters, usage: _Object) -> _PodCounters:
    """The counters once they hold the request. Those of a stock engine lag behind its answer."""
    after: _PodCounters = {}

    def rise(name: str) -> int:
        now, then = (sum(getattr(c, name) for c in pods.values()) for pods in (after, before))
        return int(now - then)

    def counted() -> bool:
        after.update(_counters(cluster))
        generated = rise("generated_tokens") >= usage["completion_tokens"]
        return generated and rise("prompt_tokens_computed") > 0

    wait_for("the pods to count the request", counted, seconds=30, every=0.5)
    return after


def _print_work(before: _PodCounters, after: _PodCounters) -> None:
    pulled = False
    for name, now in sorted(after.items(), key=lambda item: item[1].pulls_done):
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


def _counters(cluster: Cluster) -> _PodCounters:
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

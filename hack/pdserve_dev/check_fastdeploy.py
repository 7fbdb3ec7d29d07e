"""Checks on a real cluster that FastDeploy's KV reaches decode, which no readiness gate shows."""

import argparse
import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pdserve_cli.documents import ManifestError
from pdserve_cli.manifest import load_deployment
from pdserve_dev import commands
from pdserve_dev.errors import ToolError, uninterrupted
from pdserve_dev.progress import say, step, wait_for
from pdserve_operator.api import PDDeployment
from pdserve_operator.api.names import DEPLOYMENT_LABEL, MODEL_ROLES, ROLE_LABEL
from pdserve_operator.objects import condition_of
from pdserve_runtime.contract import HTTP_PORT

_PULL_SECONDS = 1800  # added to the start-up deadlines, to pull an image of tens of gigabytes
# The filler is several blocks long, so the code before it lies in KV that only prefill computed.
_FILLER = " ".join(["The weather is mild today and the roads are clear."] * 30)

Kubectl = Callable[..., str]


def run() -> None:
    parser = argparse.ArgumentParser(prog="hack/check-fastdeploy", description=__doc__)
    parser.add_argument("--context", required=True, help="the kube context; there is no default")
    parser.add_argument("--namespace", required=True)
    parser.add_argument("file", type=Path, help="with one PDDeployment that does not exist yet")
    args = parser.parse_args()
    deployment = _load(args.file)
    kubectl = partial(_kubectl, args.context, args.namespace)
    name = deployment.metadata.name
    resource = deployment.model_dump(mode="json", exclude_unset=True) | {"metadata": {"name": name}}
    # `create` refuses a name that is taken. `apply` would lead us to delete that deployment.
    kubectl("create", "--filename=-", stdin=json.dumps(resource))
    try:
        seconds = 2 * deployment.spec.startup_timeout_seconds + _PULL_SECONDS
        with step(f"Waiting for {name} to turn Ready"):
            wait_for(name, lambda: _is_up(kubectl, name), seconds=seconds, every=1)
        service = f"/api/v1/namespaces/{args.namespace}/services/{name}:{HTTP_PORT}/proxy"
        wait_for("the Service", lambda: _answers(kubectl, service), seconds=60)
        for stream in (False, True):
            with step(f"Asking for a code from the start of the prompt, with stream={stream}"):
                _ask(kubectl, service, stream)
    except ToolError:
        _show_logs(kubectl, name)
        raise
    finally:
        with uninterrupted():
            say(f"Deleting {name}")
            kubectl("delete", f"pddeployment/{name}", "--wait=false")
    print("Passed: the pods turned Ready, and decode answered from the KV that prefill sent.")


def _load(file: Path) -> PDDeployment:
    try:
        deployment = load_deployment(file)
    except ManifestError as error:
        raise ToolError(str(error)) from None
    spec = deployment.spec
    if spec.engine != "fastdeploy" or not (spec.decode.replicas and spec.router.replicas):
        raise ToolError(f"{file}: needs `engine: fastdeploy`, and replicas of every role")
    return deployment


def _kubectl(context: str, namespace: str, *arguments: str, stdin: str = "") -> str:
    command = ["kubectl", f"--context={context}", f"--namespace={namespace}", *arguments]
    return commands.output(command, stdin=stdin, seconds=300)


def _is_up(kubectl: Kubectl, name: str) -> bool:
    resource = json.loads(kubectl("get", f"pddeployment/{name}", "--output=json"))
    if (degraded := condition_of(resource, "Degraded")).get("status") == "True":
        raise ToolError(f"{degraded['reason']}: {degraded['message']}")
    return condition_of(resource, "Progressing").get("status") == "False"


def _answers(kubectl: Kubectl, service: str) -> bool:
    with suppress(ToolError):
        return bool(kubectl("get", f"--raw={service}/readyz"))
    return False


def _ask(kubectl: Kubectl, service: str, stream: bool) -> None:
    code = str(100_000 + secrets.randbelow(900_000))
    prompt = f"The code is {code}. {_FILLER} What is the code? Answer with the code alone."
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 512}
    url = f"--raw={service}/v1/chat/completions"
    reply = kubectl("create", url, "--filename=-", stdin=json.dumps(body | {"stream": stream}))
    parts = [reply]
    if stream:
        *parts, last = (event.removeprefix("data: ") for event in reply.strip().split("\n\n"))
        if last != "[DONE]":
            raise ToolError(f"the stream ended with {last[:300]!r}")
    text = "".join(_text(json.loads(part)) for part in parts)
    if code not in text:
        raise ToolError(f"the answer lacks the code {code}, so the KV may be wrong: {text[:300]!r}")


def _text(chunk: dict[str, Any]) -> str:
    if "error" in chunk:
        raise ToolError(f"the answer is an error: {chunk['error']}")
    messages = [choice.get("message") or choice["delta"] for choice in chunk["choices"]]
    return "".join(m.get(key) or "" for m in messages for key in ("reasoning_content", "content"))


def _show_logs(kubectl: Kubectl, name: str) -> None:
    selector = f"--selector={DEPLOYMENT_LABEL}={name},{ROLE_LABEL} in ({','.join(MODEL_ROLES)})"
    with suppress(ToolError):
        print(kubectl("logs", selector, "--all-containers", "--prefix", "--tail=40"))

"""Runs the tests of `pdserve check` in order, and prints each outcome as it comes."""

from collections import Counter
from collections.abc import Iterable

import typer

from pdserve_cli.check import answers, state, transfer
from pdserve_cli.check.canaries import canary_outcomes
from pdserve_cli.check.client import Client
from pdserve_cli.check.target import ModelPod, Target, find_target
from pdserve_cli.check.verdicts import Outcome, Verdict, failed, not_proved
from pdserve_cli.status.cluster import Cluster, PodError
from pdserve_cli.status.text import printable
from pdserve_operator.kube.client import ApiError
from pdserve_operator.objects import name_of


class Sheet:
    def __init__(self) -> None:
        self.tally: Counter[Verdict] = Counter()

    def add(self, subject: str, outcomes: Iterable[Outcome]) -> None:
        """A test that a pod breaks off has failed, and the later tests still run."""
        try:
            for verdict, text in outcomes:
                self.tally[verdict] += 1
                head = f"{verdict:12}{subject:14}"
                typer.echo(printable(head + text.replace("\n", "\n" + " " * len(head))))
        except PodError as error:
            self.add(subject, [failed(str(error))])


def run(cluster: Cluster, namespace: str, name: str, wait: float, seconds: float) -> bool:
    """Returns whether nothing failed."""
    target, sheet = find_target(cluster, namespace, name, wait, seconds), Sheet()
    sheet.add("resource", state.resource_outcomes(target.resource, target.pods))
    sheet.add("gates", state.gate_outcomes(target.pods))
    sheet.add("service", _service_outcomes(target))
    pods, silent = target.ask_model_pods()
    for cause in dict.fromkeys(silent.values()):
        names = ", ".join(pod for pod in silent if silent[pod] == cause)
        sheet.add("pods", [failed(f"{names}: {cause}")])
    sheet.add("fingerprints", state.fingerprint_outcomes(pods))
    sheet.add("canary", canary_outcomes(target, pods))
    try:
        _test_requests(sheet, target, pods)
    except PodError as error:
        sheet.add("answers", [failed(str(error))])
    passed = not sheet.tally[Verdict.FAILED]
    totals = ", ".join(f"{sheet.tally[verdict]} {verdict.lower()}" for verdict in Verdict)
    typer.echo(f"\n{namespace}/{name} {'passed' if passed else 'failed'}: {totals}")
    return passed


def _service_outcomes(target: Target) -> Iterable[Outcome]:
    try:
        endpoints = target.cluster.endpoints(target.namespace, name_of(target.resource))
    except ApiError as error:
        return [not_proved(str(error))]
    return state.service_outcomes(endpoints, target.routers)


def _test_requests(sheet: Sheet, target: Target, pods: list[ModelPod]) -> None:
    decodes = [pod for pod in pods if pod.status.role == "decode"]
    if not (decodes and target.routers):
        raise PodError("no request was sent, for lack of a router or a decode pod to ask")
    revision = target.resource.get("status", {}).get("revision")
    decode = max(decodes, key=lambda pod: pod.status.revision == revision)
    client = Client(target, target.routers[0], target.api_key(), decode.status.served_name)
    prompt, why_no_chat = client.fitting_prompt()
    sheet.add("answers", answers.router_outcomes(client, prompt))
    if why_no_chat:
        sheet.add("chat", [not_proved(f"the tests use plain completions: {why_no_chat}")])
    revisions = len(state.by_revision(decodes))
    sheet.add("stream", answers.stream_outcomes(client, prompt, revisions=revisions))
    sheet.add("recall", answers.recall_outcomes(client, prompt, decode))
    sheet.add("adapters", answers.adapter_outcomes(client, prompt, decodes))
    sheet.add("transfer", transfer.transfer_outcomes(client, prompt, pods))
    sheet.add("speed", transfer.speed_outcomes(target.ask_model_pods()[0]))

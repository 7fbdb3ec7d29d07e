"""A report as text for a terminal."""

from collections.abc import Iterator

from pdserve_cli.status.report import DeploymentReport, PodReport, Report
from pdserve_cli.tables import columns
from pdserve_operator.api.names import CACHE_READY_GATE, TRANSFER_GATE

_HEADER = ("POD", "ROLE", "REVISION", "READY", "CACHE-READY", "TRANSFER-VERIFIED")
_HEADER_END = ("CACHE", "TRANSPORT", "STAGE")


def as_text(report: Report) -> str:
    shown = "\n\n".join("\n".join(_lines(deployment)) for deployment in report.items)
    # Pods write these messages, so escape codes in them must not reach the terminal.
    return "".join(c if c.isprintable() or c == "\n" else " " for c in shown)


def _lines(deployment: DeploymentReport) -> Iterator[str]:
    state = "Ready" if deployment.ready else "Not ready"
    yield f"{deployment.namespace}/{deployment.name}: {state}, {deployment.reason}"
    yield deployment.message
    if deployment.commit:
        yield f"Hub commit {deployment.commit}"
    if pods := deployment.pods:
        yield ""
        yield columns([_HEADER + _HEADER_END, *(_row(pod, deployment.revision) for pod in pods)])
    problems = [(pod.name, pod.problem) for pod in pods if pod.problem]
    for name, problem in problems:
        yield f"\n{name}: {problem.reason}: {problem.message}\nWhat to do: {problem.advice}"
    own = deployment.problem
    if own and all(own.reason != problem.reason for _, problem in problems):
        yield f"\nWhat to do: {own.advice}"
    for cause in dict.fromkeys(pod.not_asked for pod in pods if pod.not_asked):
        yield f"\nSome pods have no live figures: {cause}"


def _row(pod: PodReport, current: str | None) -> tuple[str, ...]:
    gates = [pod.gates.get(name) for name in (CACHE_READY_GATE, TRANSFER_GATE)]
    cache = pod.cache
    return (
        pod.name,
        pod.role,
        (pod.revision or "-") + (" (old)" if current and pod.revision not in ("", current) else ""),
        str(pod.ready),
        *(f"{gate.open} ({gate.reason})" if gate else "-" for gate in gates),
        f"{cache.used_blocks}/{cache.blocks} blocks" if cache and cache.blocks else "-",
        cache.transport if cache else "-",
        pod.stage,
    )

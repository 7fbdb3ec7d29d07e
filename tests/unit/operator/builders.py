"""Small resources and pods for the operator's tests."""

from pathlib import Path

from pdserve_operator import render
from pdserve_operator.api import Defaults, PDDeployment
from pdserve_operator.fleet.sets import PodSet
from pdserve_runtime.contract import CacheStatus, PodStatus, TensorCounts

REPO = Path(__file__).resolve().parents[3]


def manifest(name="chat", **spec):
    return {
        "apiVersion": "pdserve.dev/v1alpha1",
        "kind": "PDDeployment",
        "metadata": {"name": name, "namespace": "team"},
        "spec": {"model": {"name": "org/model"}} | spec,
    }


def deployment(name="chat", **spec):
    return PDDeployment.model_validate(manifest(name, **spec))


def pod_template(role="decode", defaults=None, **spec):
    return render.replica_set(deployment(**spec), role, defaults or Defaults())["spec"]["template"]


def pod_set(role, pods=(), *, name=None, revision="r", conditions=(), failed=(), **spec):
    """A live set of one replica, or of as many as it has pods."""
    found = render.replica_set(deployment(**spec), role, Defaults(), revision)
    found["metadata"]["name"] = name or role
    found["spec"]["replicas"] = max(1, len(pods))
    return PodSet(found | {"status": {"conditions": list(conditions)}}, list(pods), list(failed))


def pod(name="p", *, ready=False, conditions=(), container=None, limits=None):
    """`container` overrides fields of the status of a running runtime container."""
    running = {
        "name": "runtime",
        "image": "registry.example/runtime:1",
        "containerID": "containerd://aaaa",
        "ready": ready,
        "state": {"running": {}},
    }
    return {
        "metadata": {"name": name, "namespace": "team", "uid": name, "resourceVersion": "1"}
        | {"creationTimestamp": "2026-01-01T00:00:00Z"},
        "spec": {
            "containers": [{"name": "runtime", "resources": {"limits": limits or {}}}],
            "readinessGates": [{"conditionType": "pdserve.dev/cache-ready"}],
        },
        "status": {
            "podIP": "127.0.0.1",
            "conditions": [{"type": "Ready", "status": str(ready)}, *conditions],
            "containerStatuses": [running | (container or {})],
        },
    }


def report(incarnation=None, fingerprint="f", identity=None):
    cache = incarnation and CacheStatus(
        incarnation=incarnation,
        fingerprint=fingerprint,
        identity=identity or {},
        dtype="auto",
        tensors=TensorCounts(main=4, mtp=0, scale=0),
        bytes=1024,
        block_size=16,
        blocks=8,
        free_blocks=8,
        leased_blocks=0,
        transport="zmq",
    )
    return PodStatus(
        version=f"v-{incarnation}",
        engine="builtin",
        role="decode",
        revision="r",
        phase="Starting",
        stage="allocating",
        cache=cache,
    )

"""Reads the PDDeployments in a file, as `kubectl apply` would."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from pdserve_cli.documents import ManifestError, read_documents
from pdserve_cli.kubernetes_fields import typos
from pdserve_operator.api import PDDeployment, describe_errors
from pdserve_operator.api.names import GROUP, KIND, MODEL_ROLES, SCALER_KIND
from pdserve_operator.objects import Object
from pdserve_runtime.builtin.options import parse_options
from pdserve_runtime.errors import FatalError


def load_deployments(path: Path | str, name: str | None = None) -> list[PDDeployment]:
    """The file's PDDeployments, or only those called `name`. Other objects are ignored."""
    objects = list(_objects(read_documents(Path(path))))
    found = [_validated(obj, path) for obj in objects if _is_meant_as_one(obj)]
    if not found:
        kinds = ", ".join(str(obj.get("kind", "an object with no kind")) for obj in objects)
        raise ManifestError(f"{path}: expected a {KIND}, found {kinds or 'no object'}")
    if named := [one for one in found if name in (None, one.metadata.name)]:
        return named
    raise ManifestError(f"{path}: no {KIND} is called {name}; it has {_names(found)}")


def load_deployment(path: Path | str, name: str | None = None) -> PDDeployment:
    first, *others = found = load_deployments(path, name)
    if others:
        raise ManifestError(f"{path}: choose one of {_names(found)} with --name")
    return first


def _objects(documents: list[object]) -> Iterator[Object]:
    for document in documents:
        if isinstance(document, dict):
            if str(document.get("kind")).endswith("List") and isinstance(
                items := document.get("items"), list
            ):
                yield from _objects(items)
            else:
                yield document


def _is_meant_as_one(obj: Object) -> bool:
    in_our_group = str(obj.get("apiVersion")).startswith(GROUP)
    return obj.get("kind") == KIND or (in_our_group and obj.get("kind") != SCALER_KIND)


def _validated(obj: Object, path: Path | str) -> PDDeployment:
    try:
        deployment = PDDeployment.model_validate(obj)
        if not (problems := list(typos(deployment, obj["metadata"])) + list(_bad_args(deployment))):
            return deployment
    except ValidationError as error:
        problems = describe_errors(error, PDDeployment)
    raise ManifestError("\n".join(f"{path}: {problem}" for problem in problems))


def _bad_args(deployment: PDDeployment) -> Iterator[str]:
    """Only this version's own flags are known, and `spec.image` may hold another version."""
    spec = deployment.spec
    for role in MODEL_ROLES if spec.abilities.embedded and not spec.image else ():
        try:
            parse_options(spec.role(role).args)
        except FatalError as error:
            yield f"spec.{role}.args: {error.failure.message}"


def _names(deployments: list[PDDeployment]) -> str:
    return ", ".join(one.metadata.name for one in deployments)

"""What the operator asks of each engine in order to render its pods."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pdserve_operator.api import Defaults, Spec
from pdserve_operator.objects import Object
from pdserve_runtime.contract import PodConfig


class EnginePods(NamedTuple):
    # The spec of a pod whose one container runs the model, with a supervisor on the HTTP port.
    pod: Callable[[Spec, PodConfig, Defaults], Object]
    # The image of that supervisor. All pods of one revision run the same.
    runtime_image: Callable[[Spec, Defaults], str]
    # Given that spec, the spec with a podTemplate merged in, and the podTemplate's path, this
    # restores what the engine cannot do without, or raises a TemplateError.
    protect: Callable[[Object, Object, str], None] = lambda ours, merged, path: None
    # Of a role's `args`, the values on which all pods of a revision must agree, by flag.
    agreed_args: Callable[[Sequence[str]], dict[str, str]] = lambda args: {}

"""The PDDeployment as a whole."""

import re
from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator

from pdserve_operator.api.base import ApiModel
from pdserve_operator.api.names import SERVICE_NAME_LENGTH, SERVICE_NAME_PATTERN
from pdserve_operator.api.spec import Spec

NAME_RULE = (
    f"must be a valid Service name: at most {SERVICE_NAME_LENGTH} lower-case letters, digits"
    " and '-', starting with a letter and not ending with '-'"
)


class Metadata(ApiModel):
    model_config = ConfigDict(extra="ignore")

    name: str
    namespace: str = "default"

    @field_validator("name")
    @classmethod
    def _is_a_service_name(cls, name: str) -> str:
        if len(name) > SERVICE_NAME_LENGTH or not re.fullmatch(SERVICE_NAME_PATTERN, name):
            raise ValueError(NAME_RULE)
        return name


class PDDeployment(ApiModel):
    """A model served by separate prefill and decode pods behind one OpenAI endpoint."""

    api_version: Literal["pdserve.dev/v1alpha1"]
    kind: Literal["PDDeployment"]
    metadata: Metadata
    spec: Spec
    # A status is accepted, and ignored, so that the output of `kubectl get -o yaml` loads.
    status: Any = Field(default=None, exclude=True, repr=False)

"""The PDDeployment resource as pydantic models, from which the CRD is generated."""

from pdserve_operator.api.defaults import Defaults
from pdserve_operator.api.errors import describe_errors, nearest
from pdserve_operator.api.resource import PDDeployment
from pdserve_operator.api.spec import RoleSpec, Spec
from pdserve_operator.api.status import Condition, RoleStatus, Status

import pytest

from pdserve_runtime.builtin.options import parse_options
from pdserve_runtime.errors import FatalError


@pytest.mark.parametrize(
    "args", [["--api-key", "sk-secret"], ["--api-key=sk-secret"], ["--api-key sk-secret"]]
)
def test_an_unknown_flag_is_named_without_its_value(args):
    with pytest.raises(FatalError, match=r"arguments: --api-key \[hidden\]; ") as caught:
        parse_options(["--threads", "2", *args])
    assert "secret" not in str(caught.value)

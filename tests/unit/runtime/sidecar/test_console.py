"""Which line of an engine's console is given as the cause of its death."""

import pytest

from pdserve_runtime.sidecar.console import Console
from pdserve_runtime.sidecar.processes import Process

RUN = Process(1, 1)
CORE = "\x1b[0;36m(EngineCore pid=7)\x1b[0m ERROR 01-01 00:00:00 [core.py:1] "


@pytest.fixture
def file(tmp_path):
    return tmp_path / "console.log"


def follow(file):
    console = Console(file, harmless=("[request.py",), aftershocks=("See above",))
    console.begin_run(RUN)
    return console


def write(file, *lines):
    with file.open("a") as opened:
        print(*lines, sep="\n", file=opened)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([f"{CORE}ValueError: too long", "RuntimeError: See above"], "ValueError: too long"),
        (["RuntimeError: See above"], "RuntimeError: See above"),
        (["usage: x", "vllm serve: error: no such flag"], "vllm serve: error: no such flag"),
        (["a.b.SomeError: first", f'{CORE}    raise KeyError("x")'], "SomeError: first"),
        (["ERROR [request.py:1] ValueError: one request's"], ""),
        (
            [
                "(APIServer pid=1) pydantic.ValidationError: 1 validation error for Config",
                "(APIServer pid=1)   Value error, too many heads [type=value_error]",
                "(APIServer pid=1) more",
            ],
            "ValidationError: 1 validation error for Config Value error, too many heads"
            " [type=value_error]",
        ),
    ],
)
def test_the_cause_is_the_last_error_that_follows_from_no_other(file, lines, cause):
    console = follow(file)
    write(file, *lines)
    assert console.last_error() == cause


def test_a_run_that_has_served_is_not_quoted_even_by_a_restarted_supervisor(file):
    (first := follow(file)).stop_quoting()
    second = follow(file)
    write(file, "ValueError: a prompt")
    assert first.last_error() == second.last_error() == "ValueError; see the container's log"
    write(file, "torch.OutOfMemoryError: 2 GiB")
    assert second.last_error() == "OutOfMemoryError: 2 GiB"
    write(file, "KeyError: another prompt")
    second.begin_run(Process(2, 2))
    assert not second.last_error()
    write(file, "ValueError: at the start")
    assert second.last_error() == "ValueError: at the start"


def test_the_copy_does_not_grow_without_end(file):
    console = follow(file)
    write(file, "x" * (3 << 20), "ValueError: first")
    assert console.last_error() == "ValueError: first" and not file.stat().st_size
    write(file, "ValueError: second")
    assert console.last_error() == "ValueError: second"

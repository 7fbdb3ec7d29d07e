import pytest

from pdserve_dev import images


@pytest.fixture
def source(tmp_path):
    (tmp_path / ".dockerignore").write_text("# Only these.\n*\n!code\n!README.md\n**/__pycache__\n")
    for name in ("Dockerfile", "README.md", "code/a.py", "code/__pycache__/a.pyc", "docs/a.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("before")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "is_built_from"),
    [
        ("Dockerfile", True),
        (".dockerignore", True),
        ("README.md", True),
        ("code/a.py", True),
        ("code/new.py", True),
        ("code/__pycache__/a.pyc", False),
        ("docs/a.md", False),
    ],
)
def test_only_a_file_that_a_build_reads_changes_the_digest(source, name, is_built_from):
    before = images.source_digest(source)
    with (source / name).open("a") as file:
        file.write("# edited\n")
    assert (images.source_digest(source) != before) == is_built_from

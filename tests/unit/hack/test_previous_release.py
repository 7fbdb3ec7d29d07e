import subprocess

import pytest

from pdserve_dev import previous_release
from pdserve_dev.errors import ToolError


def git(folder, *arguments):
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    return subprocess.check_output(["git", "-C", folder, *author, *arguments], text=True).strip()


@pytest.fixture
def history(tmp_path):
    """A repository with two commits, and the id of the first."""
    git(tmp_path, "init", "--quiet", "origin")
    origin = tmp_path / "origin"
    for text in ("released", "later"):
        (origin / "file").write_text(text)
        git(origin, "add", "file")
        git(origin, "commit", "--no-gpg-sign", f"--message={text}")
    return origin, git(origin, "rev-parse", "HEAD~")


def test_the_files_are_those_of_the_commit(history, tmp_path):
    previous_release.extract(*history, tmp_path / "source")
    assert (tmp_path / "source/file").read_text() == "released"


def test_a_shallow_clone_is_told_to_fetch_the_history(history, tmp_path):
    origin, commit = history
    git(tmp_path, "clone", "--quiet", "--depth=1", origin.as_uri(), "shallow")
    with pytest.raises(ToolError, match=f"{commit[:7]}.*git fetch --unshallow"):
        previous_release.extract(tmp_path / "shallow", commit, tmp_path / "source")

"""The manual holds together, and covers what users may meet."""

import ast
import re
import tomllib

import pytest

from pdserve_cli.status.advice import ADVICE
from tests.unit.operator.builders import REPO


def test_every_reason_in_the_source_has_advice():
    reasons = set()
    for file in [*(REPO / "runtime").rglob("*.py"), *(REPO / "operator").rglob("*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and file.name != "scalers.py":
                call = re.match(
                    r"(FatalError|Finding|Blocked|Failure)\((?:reason=)?'(\w+)'", ast.unparse(node)
                )
                reasons |= {call[2]} if call else set()
    assert len(reasons) > 30
    assert reasons - ADVICE.keys() == {"Complete", "NoFailure", "Serving"}


@pytest.mark.parametrize(
    "page", [*REPO.glob("*.md"), *REPO.glob("docs/*.md")], ids=lambda p: p.name
)
def test_the_manuals_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"^## (.*)", (REPO / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version

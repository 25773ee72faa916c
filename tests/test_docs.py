"""The code in the manual runs, and its generated pages are current."""

import re
import subprocess
import sys

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```py(?:thon)?\n(.*?)```", page.read_text(), re.S), 1)
}


def python(script, folder):
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_on_its_own(name, tmp_path):
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    python("example.py", tmp_path)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


@pytest.mark.parametrize(
    ("script", "page"), [("list_operators.py", "operators.md"), ("list_api.py", "api.md")]
)
def test_a_generated_page_is_current(script, page):
    assert python(script, ROOT / "docs") == (ROOT / "docs" / page).read_text(), "run `make docs`"

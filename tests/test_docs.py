"""The docs' links, paths and quoted messages still match the repository."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "llamafactory_sp"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    links = re.findall(r"\]\((?!https://)([^)]+)\)", prose_of(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\]\((docs/[\w-]+\.md)\)", prose_of(ROOT / "README.md")))
    assert linked == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}


def test_every_page_that_code_or_a_config_names_exists():
    files = [ROOT / "Makefile", *ROOT.glob("configs/*.*")]
    for folder in ("src", "scripts", "benchmarks", "examples"):
        files += (ROOT / folder).rglob("*.py")
    links = set()
    for file in files:
        links.update(re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_text()))
    assert links
    assert [link for link in links if not resolves(link, ROOT / "README.md")] == []


@pytest.mark.parametrize("name", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_every_path_in_a_guide_to_the_code_exists(name):
    paths = re.findall(r"`([\w/]+/[\w.]*)`", prose_of(ROOT / name))
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not (PACKAGE / path).exists()] == []


def test_every_message_under_troubleshooting_is_in_the_source():
    strings = []
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings.append(node.value)
    source = "\n".join(strings)
    messages = re.findall(r"\*\*`(.*?)`\*\*", prose_of(ROOT / "docs" / "troubleshooting.md"))
    fixed_parts = "…".join(messages).split("…")
    assert messages
    assert [part for part in fixed_parts if part not in source] == []

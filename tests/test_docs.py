"""The manual against the tree."""

import re
from pathlib import Path

import pytest
import typer

from rkmix.cli.app import build_app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_architecture_page_names_every_package_and_no_other():
    text = (ROOT / "docs/architecture.md").read_text().partition("## Rules")[0]
    named = {part for path in re.findall(r"`([\w/]+)/`", text) for part in path.split("/")}
    inits = (*ROOT.glob("host/**/__init__.py"), *ROOT.glob("agent/rkmix_agent/**/__init__.py"))
    others = {"agent", "benchmarks", "examples", "host", "protos", "templates", "tests"}
    assert named - others == {path.parent.name for path in inits}


def options(command):
    for parameter in command.params:
        yield from (name for name in parameter.opts if name.startswith("--"))
    for inner in getattr(command, "commands", {}).values():
        yield from options(inner)


def test_every_option_is_in_the_manual():
    documented = set(re.findall(r"--[\w-]+", "".join(page.read_text() for page in PAGES)))
    assert set(options(typer.main.get_command(build_app()))) - documented == set()

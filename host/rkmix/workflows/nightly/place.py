"""Tells a suite from the others in its history, wherever its project has been put."""

import re
from pathlib import Path

# The last word of the address, so that no host and no token is stored.
_ORIGIN = re.compile(r'\[remote "origin"\][^\[]*?\burl *= *.*?([^/:\s]+?)(?:\.git)?/?\s*$', re.M)


def suite_place(suite: Path, history: Path) -> str:
    """Its path in its project, after the project's name unless the history is the project's own.
    The project is its git checkout, or else its folder."""
    suite = suite.resolve()
    project = next((x for x in suite.parents if (x / ".git").exists()), suite.parent)
    inside = suite.relative_to(project).as_posix()
    return inside if project in history.resolve().parents else f"{_name(project)}/{inside}"


def _name(project: Path) -> str:
    """CI runners name their folders freely, so a clone is called by its repository."""
    config = project / ".git" / "config"
    origin = config.is_file() and _ORIGIN.search(config.read_text("utf-8", "replace"))
    return origin[1] if origin else project.name

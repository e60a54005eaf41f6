"""Finds the examples in the README and the manual."""

import re

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def example_policy():
    """The manual's own policy, `worst-fit`, as the text of a file."""
    return blocks(ROOT / "docs" / "own-policy.md", "python")[0]

"""Finds the examples in the README and the manual."""

import re

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def anchors(page):
    """The names by which links reach a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def commands(page):
    """The arguments of each command in a page's console blocks, and the output shown for it."""
    text = "".join(blocks(page, "console")).replace("\\\n", "")
    found = re.findall(r"^\$ (?:jitalloc|scripts/run) (.*)\n((?:(?!\$ ).*\n)*)", text, re.M)
    assert len(found) == len(re.findall(r"^\$ ", text, re.M)), f"{page} runs another program"
    return [(command.split(), shown) for command, shown in found]


def example_policy():
    """The manual's own policy, `worst-fit`, as the text of a file."""
    return blocks(ROOT / "docs" / "own-policy.md", "python")[0]

"""Keeps a spreadsheet from running a text cell of a CSV file as a formula."""

import re

_FORMULA = re.compile(r"'*\s*[-=+@]")
"""A formula, or text that would be mistaken for an escaped one."""
_NEGATIVE_INTEGER = re.compile(r"-\d+")


def as_text(cell: str) -> str:
    """The cell to write: `=1+1` becomes `'=1+1`. Other text, and `-5`, stay as they are."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NEGATIVE_INTEGER.fullmatch(cell) else cell


def from_text(cell: str) -> str:
    """The cell as it was before `as_text`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell

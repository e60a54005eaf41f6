"""Reads numbers whose digits are grouped, or that have a decimal comma, without guessing."""

import re
from decimal import Decimal

from jitalloc.traces.columns import Places

_GAPS = re.compile(r"(?<=\d)[ '\u2019\u00a0\u202f\u2009](?=\d{3}(?!\d))")
_MARKED = re.compile(r"([+-]?\d[\d.,]*)(\D.*)?", re.DOTALL)
_EXPONENT = re.compile(r"[+-]?\d([.,]\d{1,20})?e[+-]?\d{1,2}", re.I)
_FORMS = {
    ".": re.compile(r"[+-]?(\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?"),
    ",": re.compile(r"[+-]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?"),
}
"""How a number looks under each decimal mark."""


def _digits(number: str, mark: str) -> str:
    whole, _, fraction = number.partition(mark)
    whole = whole.replace(",", "").replace(".", "")
    return f"{whole}.{fraction}" if fraction.strip("0") else whole


def _readings(cell: str) -> dict[str, str]:
    """The cell in plain digits, under each decimal mark that makes sense of it."""
    text = _GAPS.sub("", cell.strip())
    if _EXPONENT.fullmatch(text):
        return dict.fromkeys(_FORMS, format(Decimal(text.replace(",", ".")).normalize(), "f"))
    match = _MARKED.fullmatch(text)
    if not match:
        return dict.fromkeys(_FORMS, text)
    number, unit = match[1], match[2] or ""
    return {
        mark: _digits(number, mark) + unit
        for mark, form in _FORMS.items()
        if form.fullmatch(number)
    }


def plain_numbers(name: str, cells: list[str], delimiter: str, places: Places) -> list[str]:
    """The cells with a point as their only mark.

    `4,096` and `4.096` can each be read two ways. Another cell of the column must settle which,
    or else commas between the cells do; otherwise it is a `TraceError`.
    """
    if all(map(str.isdigit, filter(None, cells))):
        return cells
    readings = {cell: _readings(cell) for cell in dict.fromkeys(cells)}
    marks = {next(iter(ways)) for ways in readings.values() if len(ways) == 1}
    marks = marks or ({"."} if delimiter == "," else set())
    plain = {}
    for cell, ways in readings.items():
        if len(set(ways.values())) <= 1:
            plain[cell] = next(iter(ways.values()), cell)
        elif len(marks) == 1:
            plain[cell] = ways[min(marks)]
        else:
            problem = (
                f"{name} {cell!r} may mean {' or '.join(ways.values())}; write it in plain digits"
            )
            raise places.error(cells.index(cell), problem)
    return [plain[cell] for cell in cells]

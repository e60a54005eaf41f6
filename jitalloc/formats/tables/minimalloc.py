"""MiniMalloc's CSV of lifetimes, `id,lower,upper,size`, and its plans, which add `offset`."""

import csv
import io
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jitalloc.engine.ops import OP_ALLOC, OP_FREE
from jitalloc.errors import ArgumentError
from jitalloc.files.output import Kind, compressed_by_name, path_of, refuse_other_kind, replacing
from jitalloc.files.source import Source
from jitalloc.files.spreadsheet import as_text, from_text
from jitalloc.formats.devices import Devices, Menu
from jitalloc.formats.tables import delimited
from jitalloc.formats.tables.batches import Division, with_owners
from jitalloc.formats.tables.numbers import plain_numbers
from jitalloc.traces.columns import Places, checked_sizes, integers
from jitalloc.traces.origin import Origin
from jitalloc.traces.tables.column_names import OWNERS
from jitalloc.traces.trace import Trace, assemble

COLUMNS = ("id", "lower", "upper", "size")
EMPTY_LIFETIMES = "dropped blocks whose lifetime is empty"


class Intervals(NamedTuple):
    """Each block is live from `lower` up to, but not at, `upper`."""

    ids: list[str]
    lower: np.ndarray
    upper: np.ndarray
    size: np.ndarray


_Parsed = tuple[Intervals, np.ndarray, Places]
"""With the alignment and the place of each block."""


def find_header(source: Source, lacking: int = 0) -> delimited.Header | None:
    return delimited.find_header(source, COLUMNS, ("alignment", *OWNERS), lacking)


def matches(source: Source) -> bool:
    return find_header(source) is not None


def _divide(source: Source) -> tuple[Menu, Callable[[str], _Parsed]]:
    """The file's devices, and what parses the rows of one."""
    header = find_header(source) or find_header(source, lacking=2)
    if header is None:
        raise source.error(f"there is no header {','.join(COLUMNS)}")
    delimited.check_header(source, header, COLUMNS)
    cells: dict[str, list[str]] = {name: [] for name in header.found}
    lines: list[int] = []
    first = header.line + 1
    for block in delimited.body(source, header):
        columns, numbers = delimited.cells_of(source, header, block, first)
        for name, column in columns.items():
            cells[name] += column
        lines += numbers
        first += block.count(b"\n")
    places = Places(source.name, lambda row: f"line {lines[row]}")
    batch = {name: np.array(each, object) for name, each in cells.items()}, places
    held = list(with_owners([batch]))
    division = Division(Origin(source.name), (owned for _, owned in held))
    return division.menu, lambda name: _parse(*next(division.rows_of(name, held)), header.delimiter)


def _parse(columns: Mapping[str, np.ndarray], places: Places, delimiter: str) -> _Parsed:
    cells = {name: column.tolist() for name, column in columns.items()}
    ids = [from_text(cell.strip()) for cell in cells.pop("id")]
    rows: dict[str, int] = {}
    for row, id in enumerate(ids):
        if not id:
            raise places.error(row, "the id is missing")
        if rows.setdefault(id, row) != row:
            first = places.of_event(rows[id])
            raise places.error(row, f"id {id!r} is listed twice (first on {first})")
    texts = {
        name: np.array(plain_numbers(name, column, delimiter, places), object)
        for name, column in cells.items()
    }
    lower, upper = (integers(name, texts[name], places) for name in ("lower", "upper"))
    if (upper < lower).any():
        row = int(np.argmax(upper < lower))
        raise places.error(row, f"upper {upper[row]} is less than lower {lower[row]}")
    size = checked_sizes(texts["size"], np.full(len(ids), OP_ALLOC), places)
    named_total = len(ids) > 1 and ids[-1].lower().rstrip(":") in ("total", "sum", "grand total")
    if named_total and size[-1] == size[:-1].sum():
        raise places.error(len(ids) - 1, "this row is a total and not a block; remove it")
    alignment = integers("alignment", texts.get("alignment", np.empty(0)), places, blank=1)
    return Intervals(ids, lower, upper, size), alignment, places


def read_lifetimes(source: Source, device: int | str | None = None) -> tuple[Intervals, list[str]]:
    """The lifetimes of one device of a file, and any note on which device that is.

    Raises `TraceError`, naming the line. That includes what cannot be planned: an empty lifetime,
    and an `alignment` that the sizes do not keep.
    """
    menu, parse = _divide(source)
    name, notes = menu.pick(device)
    lifetimes, alignment, places = parse(name)
    empty = lifetimes.lower == lifetimes.upper
    if empty.any():
        problem = "the lifetime is empty; upper must be more than lower"
        raise places.error(int(empty.argmax()), problem)
    unit = int(np.gcd.reduce(lifetimes.size))
    broken = unit % np.maximum(alignment, 1) != 0
    if broken.any():
        row = int(broken.argmax())
        problem = f"alignment {alignment[row]} cannot be kept; round all sizes up to a multiple"
        raise places.error(row, problem)
    return lifetimes, [*notes]


def read(source: Source) -> Devices:
    menu, parse = _divide(source)
    origin = Origin(source.name, "minimalloc")
    return Devices(menu, lambda name: _trace(parse(name)[0], menu.origin_of(name, origin)))


def _trace(lifetimes: Intervals, origin: Origin) -> Trace:
    """Blocks are numbered by row. At each moment the frees come before the allocations."""
    _, lower, upper, size = lifetimes
    rows = np.flatnonzero(lower < upper)
    order = np.argsort(np.concatenate([upper[rows], lower[rows]]), kind="stable")
    ids = np.tile(rows, 2)[order]
    columns = {"op": np.repeat([OP_FREE, OP_ALLOC], len(rows))[order], "id": ids, "size": size[ids]}
    repairs = {EMPTY_LIFETIMES: len(size) - len(rows)} if len(rows) < len(size) else {}
    return assemble(columns, replace(origin, repairs=repairs))


def check_plan_path(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raise if a plan may not be written there. A search is long, so this can be asked first."""
    if path_of(path).lower().endswith(".parquet"):
        raise ArgumentError(f"cannot write {path_of(path)}: a plan is written as CSV")
    refuse_other_kind(path, Kind("a plan", _is_plan), overwrite)


def _is_plan(source: Source) -> bool:
    return delimited.find_header(source, (*COLUMNS, "offset")) is not None


def write_plan(
    path: str | os.PathLike[str], lifetimes: Intervals, offsets: np.ndarray, overwrite: bool = False
) -> None:
    """Save a plan whole or not at all. An id that looks like a formula gets a leading `'`."""
    check_plan_path(path, overwrite)
    ids = [as_text(str(id)) for id in lifetimes.ids]
    columns = [ids, *(column.tolist() for column in (*lifetimes[1:], offsets))]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([(*COLUMNS, "offset"), *zip(*columns, strict=True)])
    with replacing(path) as file, compressed_by_name(path_of(path), file) as output:
        output.write(text.getvalue().encode(errors="backslashreplace"))

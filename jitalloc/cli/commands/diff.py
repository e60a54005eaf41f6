"""Compare two traces by source line and category, each at its peak of live data."""

import os
import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from typing import Any

import jitalloc as ja
from jitalloc.cli import inputs
from jitalloc.support.text import Answer, Reply, Section, Table
from jitalloc.units import format_size

_SIDES = ("before", "after")
_ROWS = 15
_FOLDER = re.compile(r".+[/\\]")


def add_arguments(parser: ArgumentParser) -> None:
    for side in _SIDES:
        parser.add_argument(side, metavar=side.upper(), help="a trace; - is standard input")
    parser.add_argument("--device", help="such as 1, cuda:1 or cpu, if the files have several")


def run(arguments: Namespace) -> Answer:
    files = [getattr(arguments, side) for side in _SIDES]
    if files == ["-", "-"]:
        raise ja.ArgumentError("only one of the traces can be standard input")
    traces = [ja.read_trace(inputs.source(file), inputs.device(arguments)) for file in files]
    table = ja.diff(*traces)
    rows = table.to_pylist()

    data: dict[str, Any] = {}
    sections: list[Section] = []
    for side, trace in zip(_SIDES, traces, strict=True):
        name, moment = trace.origin.source, table.schema.metadata[side.encode()].decode()
        live = sum(row[side] for row in rows)
        data[side] = {"trace": name, "at": moment, "live": live, "notes": trace.origin.remarks()}
        holds = f"live data peaks at {format_size(live)}."
        if moment != "peak":
            holds = f"it has no history, and so no peak. Its final state holds {format_size(live)}."
        sections.append(f"{side.capitalize()} is {name}: {holds}")
    sections += [*_by_category(rows), *_by_line(rows)]
    sections += [
        f"{data[side]['trace']}: {note}" for side in _SIDES for note in data[side]["notes"]
    ]
    return Reply(data | {"rows": rows}, *sections)


def _by_category(rows: list[dict[str, Any]]) -> list[Section]:
    before: Counter[str] = Counter()
    after: Counter[str] = Counter()
    for row in rows:
        before[row["category"]] += row["before"]
        after[row["category"]] += row["after"]
    names = [name for name, _ in (before | after).most_common()]
    cells = [[name, *_sizes(before[name], after[name])] for name in names]
    cells.append(["all", *_sizes(before.total(), after.total())])
    return [Table(cells, ("category", *_SIDES, "change"), range(1, 4))]


def _by_line(rows: list[dict[str, Any]]) -> list[Section]:
    changed = [row for row in rows if row["change"]]
    if not changed:
        return ["Every line holds as much as before."]
    shown = changed[:_ROWS]
    paths = [row["source"] for row in shown if _FOLDER.match(row["source"])]
    common = _FOLDER.match(os.path.commonprefix(paths))  # noqa: RUF071 (cut at a slash)
    folder = common[0] if common else ""
    cells = [
        [
            *_sizes(row["before"], row["after"]),
            row["category"],
            row["source"].removeprefix(folder) or "(no stack)",
        ]
        for row in shown
    ]
    sections: list[Section] = [Table(cells, (*_SIDES, "change", "category", "source"), range(3))]
    if folder:
        sections.append(f"The files are in {folder}")
    if rest := changed[_ROWS:]:
        change = _signed(sum(row["change"] for row in rest))
        sections.append(
            f"Rows not shown: {len(rest):,}, with a change of {change}. --json has all."
        )
    if any(row["moved_from"] for row in shown):
        sections.append("A line that has moved is shown at its new place.")
    return sections


def _sizes(before: int, after: int) -> list[str]:
    return [format_size(before), format_size(after), _signed(after - before)]


def _signed(change: int) -> str:
    return ("+" if change > 0 else "") + format_size(change)

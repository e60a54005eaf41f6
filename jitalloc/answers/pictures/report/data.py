"""The figures that the page's script draws.

The limits here keep the page under 10 MB. With every number at its longest, the cells take 4.5 MB,
the points and failures 2.5 MB, and the source lines 1.5 MB.
"""

import json
from typing import Any

import numpy as np

from jitalloc.answers.explain.explanation import Explanation
from jitalloc.answers.explain.parts import PARTS
from jitalloc.answers.pictures.blockmap import LEVELS, BlockMap, block_map, limit_of, shortened
from jitalloc.replay.outcome import Outcome
from jitalloc.replay.run import Run
from jitalloc.traces.origin import Stack
from jitalloc.traces.stacks import source_line

LONGEST_NAME = 300

_CELLS = 20_000
_POINTS = 1 << 15
_SOURCE_BYTES = 1_500_000
_MOST_REFINED = 20_000_000
"""A longer trace keeps its result's timeline, since a finer one costs a slow replay."""
_NO_SOURCE, _LEFT_OUT = 0, 1


def encoded(data: Any) -> str:
    """JSON in which nothing can end a script element or open a comment."""
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def timeline_data(result: Outcome, explanation: Explanation) -> dict[str, Any]:
    stride, levels = _levels(result)
    failures = np.array(result.failures, np.int64)
    _, first, counts = np.unique(failures // stride, return_index=True, return_counts=True)
    return {
        "events": result.events,
        "stride": stride,
        "levels": [
            {"name": name, "colour": part, "bytes": levels[name].tolist()}
            for name, part in LEVELS.items()
        ],
        "capacity": limit_of(result)[1],
        "failures": failures[first].tolist(),
        "failureCounts": counts.tolist(),
        "explained": explanation.event,
    }


def _levels(result: Outcome) -> tuple[int, dict[str, np.ndarray]]:
    """How many events make a point, and the most bytes after any of them."""
    if result.events > _MOST_REFINED:
        return int(result.timeline["event"][1]), result.timeline
    stride = max(-(-result.events // _POINTS), 1)
    levels = {name: np.zeros(-(-result.events // stride), np.int64) for name in LEVELS}
    for piece in Run(result.setup).slices(record=True):
        points = (piece.first + np.arange(piece.rows.stop - piece.rows.start)) // stride
        for name, level in levels.items():
            np.maximum.at(level, points, piece.record[name])
    return stride, levels


def map_data(result: Outcome, explanation: Explanation) -> dict[str, Any]:
    setup, pins = result.setup, [pin.event for pin in explanation.pins]
    drawn = block_map(explanation, _CELLS, pins)
    sources, source = _sources(drawn, setup.trace.origin.stacks)
    cells = {name: column.tolist() for name, column in drawn.cells.items() if name != "stack"}
    for name in ("stream", "private_pool"):  # a script's numbers would round a large handle
        cells[name] = [str(number) for number in cells[name]]
    return {
        "parts": [
            {"colour": name, "name": words, "bytes": column}
            for (name, words), column in zip(PARTS.items(), drawn.parts.T.tolist(), strict=True)
        ],
        "cells": cells | {"source": source},
        "sources": sources,
        "sourcesLeftOut": source.count(_LEFT_OUT),
        "pins": [cells["event"].index(event) for event in pins],
        "rows": drawn.rows,
        "blocks": drawn.blocks,
        "segments": drawn.segments,
    }


def _sources(drawn: BlockMap, stacks: tuple[Stack, ...]) -> tuple[list[str], list[int]]:
    """Source lines, as many as there is room for from the largest block down, and each cell's."""
    stack = drawn.cells["stack"] * (drawn.cells["blocks"] == 1)
    numbers, room = {"": _NO_SOURCE, "(source line left out)": _LEFT_OUT}, _SOURCE_BYTES
    of_stack = dict.fromkeys(stack[np.argsort(-drawn.cells["size"])].tolist(), _LEFT_OUT)
    for number in of_stack:
        line = shortened(source_line(stacks[number]), LONGEST_NAME)
        if line not in numbers and room > 0:
            numbers[line] = len(numbers)
            room -= len(encoded(line))
        of_stack[number] = numbers.get(line, _LEFT_OUT)
    return list(numbers), [of_stack[number] for number in stack.tolist()]

"""Measures the items of a loop, and chooses those that are worth running."""

import copy
import dataclasses
import itertools
import math
import time
from collections import UserDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from jitalloc.recording.dry import hooks

_MOST_PARTS = 4096
_MOST_SCANNED = 100_000
_SCAN_SECONDS = 10

Shapes = tuple[tuple[int, ...], ...]


class Size(NamedTuple):
    """Memory grows with the elements of a batch, and under attention also with their length."""

    elements: int = 0
    pairs: int = 0
    characters: int = 0


class Feed:
    """What the passes of one loop, or over one data loader, have shown."""

    def __init__(self) -> None:
        self.shapes: set[Shapes] = set()
        self.largest = Size()
        self.feeds_model = self.was_cut = False
        self.seen_all = False
        """Whether a pass has seen every item."""
        self.outgrown = False
        """Whether a later pass still had a larger one."""

    def see(self, shapes: Shapes, characters: int) -> None:
        self.shapes.add(shapes)
        elements = sum(map(math.prod, shapes))
        pairs = sum(math.prod(shape) * max(shape[1:], default=1) for shape in shapes)
        before = self.largest
        self.largest = Size(*map(max, before, (elements, pairs, characters)))
        self.outgrown |= self.seen_all and self.largest != before

    @property
    def may_have_larger(self) -> bool:
        return len(self.shapes) > 1 and (self.outgrown or not self.seen_all)

    def choose(self, items: Iterator[Any], ordinary: Any) -> list[Any]:
        """Look through the items that are left, for as long as that is cheap, and pick a few.

        The largest batch runs before and after an ordinary one, so that it meets accumulated
        gradients. If the items are counted, the highest is that ordinary one, since it may do more.
        """
        best: dict[str, Any] = {}
        highest, deadline = -1, time.monotonic() + _SCAN_SECONDS
        for count, item in enumerate(items):
            before = self.largest
            self.see(*measure(item))
            sizes = zip(Size._fields, before, self.largest, strict=True)
            best |= {name: item for name, old, new in sizes if new > old}
            number = item[0] if type(item) is tuple and item else item  # as `enumerate` gives it
            if type(number) is int and number > highest:
                highest, ordinary = number, item
            if count >= _MOST_SCANNED or time.monotonic() > deadline:
                break
        else:
            self.seen_all = True
        largest = {id(item): item for item in best.values()}.values()
        return [*map(_twin, [*largest, ordinary]), *largest]


def _twin(item: Any) -> Any:
    """The same tensors in new containers, since a loop may take its batch apart."""
    if type(item) in (list, tuple):
        return type(item)(map(_twin, item))
    return copy.copy(item) if isinstance(item, dict | UserDict) else item


def measure(batch: Any) -> tuple[Shapes, int]:
    """The shapes of a batch's arrays and lists of numbers, and the length of its longest text."""
    shapes, longest, parts = [], 0, [batch]
    for part in itertools.islice(parts, _MOST_PARTS):
        if isinstance(part, torch.nn.Parameter | torch.nn.Module):
            continue
        if isinstance(part, torch.Tensor | np.ndarray):
            with hooks.without_function_modes():
                shapes.append(() if getattr(part, "is_nested", False) else tuple(part.shape))
        elif isinstance(part, str):
            longest = max(longest, len(part))
        elif isinstance(part, list) and part and isinstance(part[0], int | float):
            shapes.append((len(part),))
        elif isinstance(part, list | tuple):
            parts += part[:_MOST_PARTS]
        elif isinstance(part, dict | UserDict):
            parts += itertools.islice(part.values(), _MOST_PARTS)
        elif part is batch or dataclasses.is_dataclass(part):
            parts += getattr(part, "__dict__", {}).values()
    return tuple(shapes), longest

"""Aligns two long sequences that differ in few places, by Myers's shortest-edit algorithm.

The search keeps a row for each edit, so after `_ROUND` edits it accepts the path that has come
furthest and starts again from there. Memory is constant, and time is linear in the length.
"""

import numpy as np

from jitalloc.compiled.jit import entry, inlined
from jitalloc.traces.origin import UNKNOWN

_ROUND = 2048
_UNREACHED = -1


def counterparts(left: np.ndarray, right: np.ndarray, most_edits: int) -> np.ndarray | None:
    """For each item of `left`, the place of its counterpart in `right`, or `UNKNOWN`.

    `right` has a row for each item: the values that its counterpart may have.
    None if more than `most_edits` items of the two together are left without a counterpart.
    """
    found = np.full(len(left), UNKNOWN, np.int64)
    reached = np.empty((_ROUND + 1, _ROUND + 1), np.int64)
    x = y = edits = 0
    while x < len(left) and y < len(right) and edits <= most_edits:
        done_x, done_y, spent = _advance(left[x:], right[y:], reached, found[x:], y)
        x, y, edits = x + done_x, y + done_y, edits + spent
    return found if edits + len(left) - x + len(right) - y <= most_edits else None


@inlined
def _is_among(value: int, rows: np.ndarray, row: int) -> bool:
    found = False
    for column in range(rows.shape[1]):
        found |= rows[row, column] == value
    return found


@inlined
def _start(reached: np.ndarray, edits: int, skipped: int, left: int, right: int) -> tuple[int, int]:
    """Where in `left` a path stands after its last edit, and `skipped` before that edit."""
    if edits == 0:
        return 0, 0
    best, before = _UNREACHED, 0
    if skipped and _UNREACHED < reached[edits - 1, skipped - 1] < left:
        best, before = reached[edits - 1, skipped - 1] + 1, skipped - 1
    if skipped < edits and best < reached[edits - 1, skipped] <= right + 2 * skipped - edits:
        best, before = reached[edits - 1, skipped], skipped
    return best, before


@entry
def _advance(
    left: np.ndarray, right: np.ndarray, reached: np.ndarray, found: np.ndarray, offset: int
) -> tuple[int, int, int]:
    """One round. Returns how far it came in each sequence, and its edits.

    `reached[edits, skipped]` is the furthest place in `left` of a path with that many edits, of
    which `skipped` pass over an item of `left` and the rest over one of `right`.
    """
    end_x = end_y = end_edits = end_skipped = 0
    for edits in range(len(reached)):
        for skipped in range(edits + 1):
            x = _start(reached, edits, skipped, len(left), len(right))[0]
            if x != _UNREACHED:
                y = x + edits - 2 * skipped
                while x < len(left) and y < len(right) and _is_among(left[x], right, y):
                    x, y = x + 1, y + 1
                if x + y > end_x + end_y:
                    end_x, end_y, end_edits, end_skipped = x, y, edits, skipped
            reached[edits, skipped] = x
        if end_x == len(left) and end_y == len(right):
            break
    skipped = end_skipped
    for edits in range(end_edits, -1, -1):
        first, before = _start(reached, edits, skipped, len(left), len(right))
        for x in range(first, reached[edits, skipped]):
            found[x] = offset + x + edits - 2 * skipped
        skipped = before
    return end_x, end_y, end_edits

"""Bottom-up filling: each valley of the skyline takes the first buffer that lives within it.

A valley that no buffer fits rises to its lower neighbour. The buffers that wait are points
(first, stop) in a tree that is sorted along a Z curve, so that each node holds points that lie
close together and a valley's query skips most nodes. Memory is O(n).
"""

from collections.abc import Callable

import numpy as np

from jitalloc.compiled.jit import entry, inlined, kernel
from jitalloc.planning.problem import ENDLESS, NONE, Problem

# Of a node's buffers: the least rank, that buffer's sections, and the bounds on all their sections.
_RANK, _FIRST, _STOP, _LATEST_FIRST, _EARLIEST_STOP = range(5)
_NO_RANK = np.iinfo(np.int32).max
_HEIGHT, _END, _BEGIN_OF_LEFT = range(3)  # of the stretch of skyline that begins at a section
_DEEPEST = 64
_SLICE = 1 << 13
"""The valleys between returns to Python: some milliseconds."""


def skyline(
    problem: Problem, order: np.ndarray, give_up: Callable[[], bool] = lambda: False
) -> np.ndarray | None:
    """The offsets, or None once `give_up()` is true. It is called every few milliseconds."""
    count = len(order)
    first, stop, padded = problem.first[order], problem.stop[order], problem.padded[order]
    leaves = 1 << (count - 1).bit_length()
    leaf = np.empty(count, np.int64)
    leaf[np.argsort(_spread(first) | _spread(stop) << 1)] = np.arange(leaves, leaves + count)
    tree = np.empty((2 * leaves, 5), np.int32)
    _build_tree(tree, leaf, first, stop)
    line = np.zeros((problem.sections + 1, 3), np.int64)
    line[0, _END], line[-1, _HEIGHT] = problem.sections, ENDLESS
    found, waiting = np.empty(count, np.int64), np.empty(_DEEPEST, np.int64)
    at = 0
    while (at := _fill(tree, leaf, padded, line, at, found, waiting)) != NONE:
        if give_up():
            return None
    offsets = np.empty_like(found)
    offsets[order] = found
    return offsets


def _spread(values: np.ndarray) -> np.ndarray:
    """Numbers of 31 bits, with a zero put in front of each bit."""
    for width in (16, 8, 4, 2, 1):
        values = (values | values << width) & (2**64 - 1) // (2**width + 1)
    return values


@inlined
def _set_node(tree: np.ndarray, node: int, rank: int, first: int, stop: int) -> None:
    tree[node, _RANK] = rank
    tree[node, _FIRST] = tree[node, _LATEST_FIRST] = first
    tree[node, _STOP] = tree[node, _EARLIEST_STOP] = stop


@inlined
def _empty(tree: np.ndarray, node: int) -> None:
    _set_node(tree, node, _NO_RANK, NONE, _NO_RANK)


@inlined
def _gather(tree: np.ndarray, node: int) -> None:
    left, right = 2 * node, 2 * node + 1
    least = left + (tree[right, _RANK] < tree[left, _RANK])
    _set_node(tree, node, tree[least, _RANK], tree[least, _FIRST], tree[least, _STOP])
    tree[node, _LATEST_FIRST] = max(tree[left, _LATEST_FIRST], tree[right, _LATEST_FIRST])
    tree[node, _EARLIEST_STOP] = min(tree[left, _EARLIEST_STOP], tree[right, _EARLIEST_STOP])


@entry
def _build_tree(tree: np.ndarray, leaf: np.ndarray, first: np.ndarray, stop: np.ndarray) -> None:
    leaves = len(tree) // 2
    for node in range(leaves + len(leaf), len(tree)):
        _empty(tree, node)
    for rank, node in enumerate(leaf):
        _set_node(tree, node, rank, first[rank], stop[rank])
    for node in range(leaves - 1, 0, -1):
        _gather(tree, node)


@kernel
def _first_within(tree: np.ndarray, begin: int, end: int, waiting: np.ndarray) -> int:
    """The least rank among the buffers that live within [begin, end), or `_NO_RANK`."""
    best, count, waiting[0] = _NO_RANK, 1, 1
    while count:
        count -= 1
        node = waiting[count]
        rank = tree[node, _RANK]
        if rank >= best or tree[node, _LATEST_FIRST] < begin or tree[node, _EARLIEST_STOP] > end:
            continue
        if tree[node, _FIRST] >= begin and tree[node, _STOP] <= end:
            best = rank
        else:
            sooner = 2 * node + (tree[2 * node, _RANK] != rank)
            waiting[count], waiting[count + 1] = sooner ^ 1, sooner
            count += 2
    return best


@inlined
def _level(line: np.ndarray, begin: int, end: int, height: int) -> None:
    if begin < end:
        line[begin, _HEIGHT], line[begin, _END], line[end, _BEGIN_OF_LEFT] = height, end, begin


@entry
def _fill(
    tree: np.ndarray,
    leaf: np.ndarray,
    padded: np.ndarray,
    line: np.ndarray,
    begin: int,
    offsets: np.ndarray,
    waiting: np.ndarray,
) -> int:
    """Walk downhill from a stretch and fill valleys. Returns where to go on, or `NONE`."""
    for _ in range(_SLICE):
        if tree[1, _RANK] == _NO_RANK:
            return NONE
        height, end, left = line[begin, _HEIGHT], line[begin, _END], line[begin, _BEGIN_OF_LEFT]
        left_wall, right_wall = line[left, _HEIGHT] if begin else ENDLESS, line[end, _HEIGHT]
        if left_wall <= height:
            if left_wall == height:
                _level(line, left, end, height)
            begin = left
        elif right_wall == height:
            _level(line, begin, line[end, _END], height)
        elif right_wall < height:
            begin = end
        else:
            rank = _first_within(tree, begin, end, waiting)
            if rank == _NO_RANK:
                line[begin, _HEIGHT] = min(left_wall, right_wall)
                continue
            offsets[rank], node = height, leaf[rank]
            first, stop = tree[node, _FIRST], tree[node, _STOP]
            _level(line, begin, first, height)
            _level(line, first, stop, height + padded[rank])
            _level(line, stop, end, height)
            _empty(tree, node)
            while node > 1:
                node >>= 1
                _gather(tree, node)
    return begin

"""A depth-first search that packs buffers within a capacity, or proves that they cannot be.

It builds from the bottom up. A section's *floor* is its height so far, and a *valley* is a stretch
of sections with one floor that lies below both its neighbours, the *walls*. Each step takes one
section of a valley, and tries a buffer on its floor; if that fails, the buffer is *barred* from
that height. Three ideas from MiniMalloc (Moffitt, ASPLOS 2023) prune the search:

- Every buffer rests on another or on the ground, since lowering a buffer harms no plan.
- A section's unplaced buffers must fit above the lowest offset that any of them can still take.
- A gap is never left where a buffer would fit, since the plan with the buffer there is no worse.

The rest comes from constraint solvers. Each failure names the stretch of sections that caused it,
and the search jumps back over all steps that lie outside that stretch, which also keeps
independent stretches apart. Sections gain weight when they fail, and the next section is the one
with the fewest choices for its weight.
"""

from typing import NamedTuple

import numpy as np

from jitalloc.compiled.jit import entry, inlined, kernel
from jitalloc.planning.problem import ENDLESS, NONE, Problem

UNDECIDED, PACKED, IMPOSSIBLE = range(3)

# The rows of `cells`, which hold all that a step changes. For each section: its height, the bytes
# still to place in it, and how many of those buffers live in the section before it too.
_FLOOR, _UNPLACED, _CROSSING = range(3)
# For each buffer: twice the highest floor under it, plus 1 if it cannot lie just there.
_LOWEST = 3
_PLACED = ENDLESS

# The columns of `steps`: the buffer to bar if the step fails (NONE if it had no alternative), the
# length of the trail before it, the sections that it changed, and those that it relied on.
_BUFFER, _MARK, _BEGIN, _END, _REASON_BEGIN, _REASON_END = range(6)
_DEPTH, _TRAIL, _FAILED_BEGIN, _FAILED_END = range(4)  # the entries of `counts`


class Style(NamedTuple):
    """What makes one attempt differ from another. No style loses a solution."""

    capacity: int
    ceiling: int
    """The highest that a padded buffer can reach when its own bytes are within the capacity."""
    priority: np.ndarray
    """Of the buffers that could go in one place, the highest goes first."""
    flush: float
    """The priority gained for each edge that lines up with the valley's."""
    gravity: float
    """How much low valleys are preferred, for each byte of height."""


class Board(NamedTuple):
    """The state of a search. Buffers are sorted by their first section."""

    first: np.ndarray
    stop: np.ndarray
    size: np.ndarray
    padded: np.ndarray
    born: np.ndarray
    """How many buffers begin before each section."""
    members: np.ndarray
    """The buffers of section s are members[member_at[s]:member_at[s + 1]]."""
    member_at: np.ndarray
    cells: np.ndarray
    offsets: np.ndarray
    weight: np.ndarray
    witness: np.ndarray
    """For each section, the buffer that last showed that the rest can still fit."""
    choices: np.ndarray
    counts: np.ndarray
    steps: np.ndarray
    trail: np.ndarray
    """The place and old value of each changed cell."""


class Packer:
    """Attempts at one problem, whose buffers are sorted by first section, above given floors.

    Memory grows with the number of pairs that overlap in time, and a step takes O(n).
    """

    def __init__(self, problem: Problem, floors: np.ndarray) -> None:
        first, stop, size, padded, sections = problem
        count, ones = len(first), np.ones_like(first)
        live, born = problem.live(ones), np.searchsorted(first, np.arange(sections + 1))
        cells = np.zeros((4, max(count, sections) + 1), np.int64)
        cells[_FLOOR, :sections], cells[_UNPLACED, :sections] = floors, problem.live(padded)
        cells[_CROSSING, :sections] = live - np.diff(born)
        cells[_LOWEST, :count] = 2 * problem.greatest_by_buffer(floors)
        member_at = np.concatenate([[0], np.cumsum(live)])
        members = np.empty(member_at[-1], np.int32)
        _list_members(first, stop, member_at.copy(), members)
        self._board = Board(
            *(first, stop, size, padded, born, members, member_at, cells),
            offsets=np.zeros(count, np.int64),
            weight=np.ones(sections),
            witness=members[np.minimum(member_at[:-1], len(members) - 1)],
            choices=np.zeros(sections + 1, np.int64),
            counts=np.zeros(4, np.int64),
            steps=np.empty((8 * count, 6), np.int64),
            trail=np.empty((16 * cells.size, 2), np.int64),
        )
        self._start = cells.copy()

    @property
    def offsets(self) -> np.ndarray:
        """The plan, once `advance` has returned `PACKED`."""
        return self._board.offsets

    def restart(self, share: float) -> None:
        """Take all buffers out, and keep that share of the weight that sections have gained."""
        board = self._board
        board.cells[:], board.counts[:] = self._start, 0
        board.weight[:] = 1 + share * (board.weight - 1)

    def advance(self, style: Style, steps: int) -> int:
        """Go on for at most that many steps, in the same style since the last restart."""
        while True:
            verdict, steps = _advance(self._board, style, steps)
            if verdict != UNDECIDED or not steps:
                return verdict
            name = "steps" if self._board.counts[_DEPTH] == len(self._board.steps) else "trail"
            self._board = self._board._replace(
                **{name: np.tile(getattr(self._board, name), (2, 1))}
            )


@entry
def _list_members(first: np.ndarray, stop: np.ndarray, at: np.ndarray, members: np.ndarray) -> None:
    for buffer in range(len(first)):
        for section in range(first[buffer], stop[buffer]):
            members[at[section]] = buffer
            at[section] += 1


@inlined
def _set(board: Board, row: int, column: int, value: int) -> None:
    at = board.counts[_TRAIL]
    board.trail[at, 0], board.trail[at, 1] = column << 2 | row, board.cells[row, column]
    board.cells[row, column], board.counts[_TRAIL] = value, at + 1


@inlined
def _begin_step(board: Board, buffer: int, begin: int, end: int, reason: tuple[int, int]) -> None:
    step = board.steps[board.counts[_DEPTH]]
    step[_BUFFER], step[_MARK], step[_BEGIN], step[_END] = buffer, board.counts[_TRAIL], begin, end
    step[_REASON_BEGIN], step[_REASON_END] = reason
    board.counts[_DEPTH] += 1


@inlined
def _fail(board: Board, section: int, reason: tuple[int, int]) -> None:
    board.weight[section] += 1
    board.counts[_FAILED_BEGIN], board.counts[_FAILED_END] = reason


@inlined
def _member_rows(board: Board, section: int) -> slice:
    """Where `members` lists a section's buffers."""
    return slice(board.member_at[section], board.member_at[section + 1])


@inlined
def _obstacles(board: Board, section: int, room: int) -> tuple[int, int]:
    """A short stretch of sections that keeps all of a section's buffers above `room`."""
    floor, lowest = board.cells[_FLOOR], board.cells[_LOWEST]
    begin, end = section, section + 1
    for buffer in board.members[_member_rows(board, section)]:
        first, stop = board.first[buffer], board.stop[buffer]
        if lowest[buffer] == 2 * room + 1:
            begin, end = min(begin, first), max(end, stop)
        elif lowest[buffer] != _PLACED:
            left = right = section
            while left >= first and floor[left] <= room:
                left -= 1
            while right < stop and floor[right] <= room:
                right += 1
            if left >= first and (right == stop or begin - left <= right + 1 - end):
                begin = min(begin, left)
            else:
                end = max(end, right + 1)
    return begin, end


@inlined
def _sections_fit(board: Board, style: Style) -> bool:
    """Whether each section has a buffer that can lie low enough, and one that can lie on top."""
    floor, unplaced, lowest = board.cells[_FLOOR], board.cells[_UNPLACED], board.cells[_LOWEST]
    for section in range(len(board.weight)):
        if not unplaced[section]:
            continue
        room = style.ceiling - unplaced[section]
        if lowest[board.witness[section]] > 2 * room:
            least = _PLACED
            for buffer in board.members[_member_rows(board, section)]:
                if lowest[buffer] < least:
                    least, board.witness[section] = lowest[buffer], buffer
            if least > 2 * room:
                _fail(board, section, _obstacles(board, section, room))
                return False
        excess = floor[section] + unplaced[section] - style.capacity
        if excess > 0:
            for buffer in board.members[_member_rows(board, section)]:
                if lowest[buffer] != _PLACED and _padding(board, buffer) >= excess:
                    break
            else:
                _fail(board, section, (section, section + 1))
                return False
    return True


@inlined
def _padding(board: Board, buffer: int) -> int:
    return board.padded[buffer] - board.size[buffer]


@inlined
def _walls(board: Board, begin: int, end: int) -> tuple[int, int]:
    """The floors on both sides of a stretch. One that no buffer reaches across is endless."""
    floor, crossing = board.cells[_FLOOR], board.cells[_CROSSING]
    left_wall = floor[begin - 1] if crossing[begin] else ENDLESS
    right_wall = floor[end] if crossing[end] else ENDLESS
    return left_wall, right_wall


@inlined
def _raise_valley(board: Board, begin: int, end: int, wall: int, reason: tuple[int, int]) -> None:
    _begin_step(board, NONE, begin, end, reason)
    for section in range(begin, end):
        _set(board, _FLOOR, section, wall)
    for buffer in range(board.born[end]):
        if board.stop[buffer] > begin and board.cells[_LOWEST, buffer] < 2 * wall:
            _set(board, _LOWEST, buffer, 2 * wall + 1)


@inlined
def _best_buffer(board: Board, style: Style, begin: int, end: int, section: int) -> int:
    """The buffer to try first in one section of a valley."""
    height, (left_wall, right_wall) = board.cells[_FLOOR, begin], _walls(board, begin, end)
    best, best_score = NONE, -np.inf
    for buffer in range(board.born[begin], board.born[section + 1]):
        if board.cells[_LOWEST, buffer] == 2 * height and board.stop[buffer] > section:
            top = height + board.padded[buffer]
            edges = (board.first[buffer] == begin) * (1 + (top == left_wall))
            edges += (board.stop[buffer] == end) * (1 + (top == right_wall))
            score = style.priority[buffer] + style.flush * edges
            if score > best_score:
                best, best_score = buffer, score
    return best


@inlined
def _place(board: Board, buffer: int) -> None:
    cells, first, stop = board.cells, board.first[buffer], board.stop[buffer]
    height, padding = cells[_FLOOR, first], _padding(board, buffer)
    top = height + board.padded[buffer]
    # A buffer that outlives all that it meets can be moved to the bottom of any plan.
    certain = not (cells[_CROSSING, first] or cells[_CROSSING, stop] or padding)
    _begin_step(board, NONE if certain else buffer, first, stop, (first, stop))
    board.offsets[buffer] = height
    _set(board, _LOWEST, buffer, _PLACED)
    for section in range(first, stop):
        _set(board, _FLOOR, section, top)
        _set(board, _UNPLACED, section, cells[_UNPLACED, section] - board.padded[buffer])
        if section > first:
            _set(board, _CROSSING, section, cells[_CROSSING, section] - 1)
    for other in range(board.born[stop]):
        if cells[_LOWEST, other] <= 2 * top + 1 and board.stop[other] > first:
            # Two buffers of one lifetime can change places, so a bar on the upper one holds.
            swaps = board.first[other] == first and board.stop[other] == stop
            swaps = swaps and _padding(board, other) <= padding
            _set(board, _LOWEST, other, 2 * top + (cells[_LOWEST, other] & swaps))


@inlined
def _step(board: Board, style: Style) -> int:
    """Raise a valley that nothing can fill, or else place a buffer where there is least choice."""
    floor, unplaced, lowest = board.cells[_FLOOR], board.cells[_UNPLACED], board.cells[_LOWEST]
    choices, best, best_score, end = board.choices, (NONE, NONE, NONE), np.inf, 0
    while end < len(board.weight):
        begin, height, end = end, floor[end], end + 1
        while board.cells[_CROSSING, end] and floor[end] == height:
            end += 1
        left_wall, right_wall = _walls(board, begin, end)
        wall = min(left_wall, right_wall)
        if wall < height or not unplaced[begin]:
            continue
        reason = begin - (left_wall < ENDLESS), end + (right_wall < ENDLESS)
        least_open = least_barred = ENDLESS
        for section in range(begin, end):
            choices[section] = 0
        for buffer in range(board.born[begin], board.born[end]):
            if lowest[buffer] == 2 * height:
                least_open = min(least_open, board.padded[buffer])
                choices[board.first[buffer]] += 1
                choices[board.stop[buffer]] -= 1
            elif lowest[buffer] == 2 * height + 1:
                least_barred = min(least_barred, board.padded[buffer])
        if least_open == ENDLESS:
            if least_barred <= wall - height:
                _fail(board, begin, reason)
                return IMPOSSIBLE
            _raise_valley(board, begin, end, wall, reason)
            return UNDECIDED
        least_gap, buffers = min(least_open, wall - height), 0
        for section in range(begin, end):
            buffers += choices[section]
            ways = buffers + (height + least_gap + unplaced[section] <= style.ceiling)
            if not ways:
                _fail(board, section, reason)
                return IMPOSSIBLE
            score = (ways > 1) * ways * (1 + style.gravity * height) / board.weight[section]
            if buffers and score < best_score:
                best, best_score = (begin, end, section), score
    if best_score == np.inf:
        return PACKED
    _place(board, _best_buffer(board, style, *best))
    return UNDECIDED


@kernel
def _jump_back(board: Board) -> bool:
    """Undo steps up to the last choice that had a part in the failure, and bar it, if any had."""
    counts = board.counts
    begin, end = counts[_FAILED_BEGIN], counts[_FAILED_END]
    while counts[_DEPTH]:
        counts[_DEPTH] -= 1
        step = board.steps[counts[_DEPTH]]
        for at in range(counts[_TRAIL] - 1, step[_MARK] - 1, -1):
            board.cells[board.trail[at, 0] & 3, board.trail[at, 0] >> 2] = board.trail[at, 1]
        counts[_TRAIL] = step[_MARK]
        buffer, first, stop = step[_BUFFER], step[_BEGIN], step[_END]
        if stop <= begin or end <= first:
            continue
        begin, end = min(begin, step[_REASON_BEGIN]), max(end, step[_REASON_END])
        if buffer != NONE:
            _begin_step(board, NONE, first, stop, (begin, end))
            for twin in range(board.born[first], board.born[first + 1]):
                alike = board.stop[twin] == stop and board.size[twin] == board.size[buffer]
                if alike and board.cells[_LOWEST, twin] != _PLACED:
                    _set(board, _LOWEST, twin, board.cells[_LOWEST, twin] | 1)
            return True
    return False


@entry
def _advance(board: Board, style: Style, steps: int) -> tuple[int, int]:
    """The verdict, and the steps not taken for want of room in `steps` or `trail`."""
    counts = board.counts
    while steps and counts[_DEPTH] < len(board.steps):
        if counts[_TRAIL] + board.cells.size > len(board.trail):
            break
        steps -= 1
        verdict = _step(board, style) if _sections_fit(board, style) else IMPOSSIBLE
        if verdict == PACKED or (verdict == IMPOSSIBLE and not _jump_back(board)):
            return verdict, steps
    return UNDECIDED, steps

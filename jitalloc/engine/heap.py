"""The heap's tables, column by column, and how they grow.

Kernels cannot allocate. When a table runs low they pause the replay after the present event,
and Python calls `make_room`. The margins below are what one event may still use.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import int64, uint8, uint32

from jitalloc.compiled.jit import inlined
from jitalloc.compiled.struct import Column, Counter, Struct, new_columns
from jitalloc.errors import StateError
from jitalloc.units import MiB

NONE = 0
"""No row. Row 0 of each table is never used, so following a missing link is harmless."""

FREE, USED, HUGE, INVALID, HOLE, CACHED, OVERHEAD = range(7)
"""A block's state. The first four are Paddle's chunk types, and a hole has no memory mapped.

A cached block has been freed, but the policy holds it for reuse and does not merge it. Overhead is
memory that the allocator keeps for itself. Neither has an owner or counts as allocated.
"""
STATE_NAMES = ("free", "used", "huge", "invalid", "hole", "cached", "overhead")

BIN_BITS = 12
"""Each pool has 2**BIN_BITS bins of free blocks: 64 for each power of two."""

LANDMARK = 1 << 31
"""Set in the `bin` column for a block that is in its bin's tree too, or in a pool's B-tree."""

NODE_CELLS = 16
"""The cells in a node of a B-tree."""
MAX_HEIGHT = 32

LAST = (1 << 63) - 1
"""Sorts after every size, rank and address."""

NO_LIMIT = 1 << 60
SEGMENT_ALIGNMENT = 2 * MiB
ADDRESS_LIMIT = 1 << 61
MIDDLE_ADDRESS = 1 << 62
RISING, DRIVER = 0, 1
"""How segments get addresses: each above the last, or as in `driver.py` on either side of
`MIDDLE_ADDRESS`. A higher number is the seed of a driver that sometimes strays from its rule."""
MAX_FAILURES = 100_000
MAX_REFUSALS = 16
TIMELINE_POINTS = 4096
SPARE_ROWS = 256
_MAX_ROWS = 1 << 32
_FIRST_ROWS = 2 * SPARE_ROWS

Rows = dict[str, int]
"""How many rows each table has room for. One that is left out has one."""


class Layout(NamedTuple):
    """What a policy needs of its heap."""

    pools: int = 1
    """How many pools the index has; with `per_lane`, that many for each lane."""
    per_lane: bool = False
    header: int = 0
    """The bytes from a block's start to the user's pointer."""
    own_ties: bool = False
    """Whether `heap.tie`, and not the address, orders blocks of one size."""
    burst: int = 0
    """How many rows one event may add to the blocks or an own table, for each row that it has."""
    own_lists: bool = False
    """Whether free blocks may be kept in the policy's own lists, outside the index."""
    lane_words: int = 0
    """How many words of `heap.lane_state` each lane has."""
    overlap: int = 0
    """The bytes past a block's end that its owner may use."""
    block_words: int = 0
    """How many words of `heap.block_data` each block has."""
    tables: tuple[int, ...] = ()
    """For each table of the policy's own, how many words a row has."""
    spare_rows: int = SPARE_ROWS
    """How many rows one event may add besides its `burst`."""
    ties_as_addresses: bool = False
    """Whether `heap.tie` also takes the address's place in `index_by_address` and `first_fit`."""


class Heap(Struct):
    """All of one allocator's metadata, as struct-of-arrays tables."""

    # One row for each block.
    size = Column("block", int64)
    address = Column("block", int64)  # simulated; `segment_base` has the real ones
    request = Column("block", int64)  # the bytes asked for, while the block is in use
    state = Column("block", uint8)
    segment = Column("block", uint32)
    left = Column("block", uint32)
    right = Column("block", uint32)  # also links the recycled rows
    bin = Column("block", uint32)  # where the index files it; 0 if it is not in the index
    previous = Column("block", uint32)  # in the bin's list
    next = Column("block", uint32)
    lower = Column("block", uint32)  # in the bin's tree, if it is a landmark
    higher = Column("block", uint32)
    parent = Column("block", uint32)
    rank = Column("block", int64)  # orders the blocks of a ranked pool
    tie = Column("block", int64, alias="address")  # the address column, unless `own_ties`
    position = Column("alias", int64, alias="address")  # what orders a B-tree: `address` or `tie`

    # One row for each segment.
    segment_first = Column("segment", uint32)  # its leftmost block; NONE once it is given back
    segment_pool = Column("segment", uint32)
    segment_number = Column("segment", int64)  # from 0, in order of creation
    segment_address = Column("segment", int64)
    segment_base = Column("segment", int64)  # where the system put it
    segment_index = Column("segment", int64)  # the system allocator's tag
    segment_size = Column("segment", int64)  # the addresses that its blocks tile
    segment_span = Column("segment", int64)  # the addresses that it may grow to
    segment_held = Column("segment", int64)  # the bytes that count as reserved
    segment_expandable = Column("segment", uint8)
    segment_range = Column("segment", int64)  # the driver's range, by a number that rises with time
    segment_extent = Column("segment", int64)  # the size of that range
    segment_stamp = Column("segment", int64)  # the policy's to use
    segment_touched = Column("segment", uint8)  # whether it is listed in `touched`
    touched = Column("segment", uint32)  # a list of the segments that may have memory to give back
    spare_segments = Column("segment", uint32)  # a list of recycled rows

    # One row for each gap in the driver's ranges.
    gap_range = Column("gap", int64)
    gap_extent = Column("gap", int64)
    gap_address = Column("gap", int64)
    gap_size = Column("gap", int64)

    # The free-block index: a list for each bin, under a two-level bitmap for each pool.
    first = Column("bin", uint32)
    root = Column("bin", uint32)  # of the tree of its landmarks
    bin_bits = Column("word", int64)
    word_bits = Column("pool", int64)
    ranked = Column("pool", uint8)

    # The B-trees of the pools that are kept in address order.
    tree = Column("pool", uint32)  # the root node. A node goes by the number of its first cell.
    tree_height = Column("pool", uint8)  # 0 if the root is a leaf
    cell_address = Column("cell", int64)
    cell_size = Column("cell", int64)
    cell_row = Column("cell", uint32)  # a block or a child; also links the recycled nodes
    path = Column("level", int64)  # the cells that the latest search went through

    # One row for each pair of stream and private pool, and one for each slot of a trace.
    lane_stream = Column("lane", int64)
    lane_pool = Column("lane", int64)
    lane_flags = Column("lane", int64)  # the policy's to use
    lane_state = Column("lane word", int64)  # the policy's to use: `lane_words` for each lane
    block_of = Column("slot", uint32)
    ticket = Column("slot", int64)  # step by step: the live handle, or the next spare slot

    # The policy's to use: `block_words` for each block, and the tables of `tables.py`.
    block_data = Column("block word", int64)
    table_data = Column("table word", int64)
    table_start = Column("table", int64)
    table_width = Column("table", int64)
    table_used = Column("table", int64)  # rows ever used, row 0 included
    table_limit = Column("table", int64)  # past this, pause
    table_rows = Column("table", int64)
    table_spare = Column("table", int64)

    # The chunk being replayed, and where to record what happened to each of its events.
    event_op = Column("event", uint8)
    event_slot = Column("event", uint32)
    event_size = Column("event", int64)
    event_lane = Column("event", uint32)
    event_call = Column("event", int64)
    event_alignment = Column("event", int64)
    event_hint = Column("event", int64)
    event_time = Column("event", int64)
    event_stack = Column("event", int64)
    event_category = Column("event", int64)
    event_step = Column("event", int64)
    record = Column("event", int64)

    failures = Column("failure", int64)
    refused_at = Column("refusal", int64)  # the first events that lowered `least_refused`
    refused_below = Column("refusal", int64)  # what each lowered it to
    spans = Column("span", int64)  # for `contents.py`
    timeline = Column("point", int64)  # requested, allocated and reserved, for each point
    observers = Column("observer", int64)  # for each, the address of its entry and of its state

    # Used only by a guarded replay.
    lengths = Column("guard", int64)  # of each column
    written = Column("guard", int64)  # the blocks that the present event has written
    owned = Column("guard", int64)  # for each block, its size when it was handed out, or 0

    # The room in the tables, and addresses in this process.
    block_limit = Counter()  # past this, pause
    block_rows = Counter()
    segment_rows = Counter()
    cell_rows = Counter()
    lane_rows = Counter()
    slot_rows = Counter()
    settings = Counter()  # the address of the policy's record
    replay = Counter()  # the address of the policy's compiled loop
    system = Counter()  # the address of a callback; 0 for the simulated system

    # A copy of the heap has the counters from here on.
    blocks = Counter()  # rows ever used, row 0 included
    spare_block = Counter()
    segments = Counter()
    spare_segment_count = Counter()
    touched_count = Counter()
    cells = Counter()
    spare_node = Counter()
    path_root = Counter()  # the tree that `path` leads down; NONE once a tree has changed shape
    lanes = Counter()
    slots = Counter()
    spare_slot = Counter()
    tickets = Counter()
    tables = Counter()
    table_words = Counter()

    header = Counter()  # the bytes from a block's start to the user's pointer
    overlap = Counter()  # the bytes past a block's end that its owner may use
    alignment = Counter()  # of the wrapping AlignedAllocator; 0 without one

    capacity = Counter()
    agreed = Counter()  # the system's answer, which stays 0 if an interrupt cuts it short
    least_refused = Counter()  # the least capacity that would have changed one of its answers
    refusals = Counter()
    follow_system = Counter()  # whether the system's addresses also order the blocks
    addresses = Counter()  # RISING, DRIVER or a seed
    gaps = Counter()
    narrow_gaps = Counter()  # this many of the first gaps are all smaller than `narrow_size`
    narrow_size = Counter()
    next_address = Counter()
    segments_made = Counter()

    first_event = Counter()  # the index in the trace of the chunk's first event
    event = Counter()
    end = Counter()
    stop = Counter()  # where the inner loop ends; pausing lowers it
    prefetch_until = Counter()
    lane_mask = Counter()  # 0 if the chunk has no lane column, else all ones
    call_mask = Counter()
    alignment_mask = Counter()
    hint_mask = Counter()
    time_mask = Counter()
    stack_mask = Counter()
    category_mask = Counter()
    step_mask = Counter()
    resizing = Counter()  # the block of a realloc, between its free and its allocation
    resizing_state = Counter()
    resizing_lane = Counter()
    paused = Counter()
    started = Counter()
    recording = Counter()
    pause_on_failure = Counter()
    observer_count = Counter()
    observer_state = Counter()  # the address of the running observer's state, or 0
    freed = Counter()  # for observers: by how much the event lowered `requested`

    written_count = Counter()
    suspect = Counter()  # whether the latest event may have broken an invariant
    bad_column = Counter()
    bad_row = Counter()

    requested = Counter()
    allocated = Counter()
    reserved = Counter()
    failure_count = Counter()
    system_allocations = Counter()
    system_frees = Counter()
    retries = Counter()
    bytes_moved = Counter()
    point = Counter()
    point_end = Counter()
    stride = Counter()
    high_reserved = Counter()

    def __init__(
        self, capacity: int | None = None, *fields: Any, rows: Rows | None = None, **named: Any
    ) -> None:
        """`rows` are those of an earlier heap with this layout. The rest is as for `Layout`."""
        layout = Layout(*fields, **named)
        self.rows: Rows = {
            "block": _FIRST_ROWS,
            "segment": _FIRST_ROWS,
            "slot": _FIRST_ROWS - SPARE_ROWS,
            "cell": (2 + SPARE_ROWS) * NODE_CELLS,
            "level": MAX_HEIGHT,
            "refusal": MAX_REFUSALS,
            "point": 3 * TIMELINE_POINTS,
            "pool": layout.pools,
            "word": layout.pools << (BIN_BITS - 6),
            "bin": layout.pools << BIN_BITS,
            "table": len(layout.tables),
        } | (rows or {})
        super().__init__(**self.rows)
        self.layout, self.own_ties = layout, layout.own_ties
        self.header, self.overlap = layout.header, layout.overlap
        self.settings_record: np.ndarray = np.zeros(0)  # what `settings` points to
        self.system_callback: object = None  # what `system` points to
        self.pools_per_lane = layout.pools if layout.per_lane else 0
        self.own_lists = layout.own_lists
        self.check_policy: Callable[[Heap], None] | None = None  # the policy's own invariants
        self._set_aliases()
        if layout.tables:
            self.tables = len(layout.tables)
            self.table_width[:], self.table_used[:] = layout.tables, 1
        self.failures = np.empty(MAX_FAILURES, int64)
        self.state[NONE] = INVALID
        self.capacity = NO_LIMIT if capacity is None else capacity
        self.least_refused = NO_LIMIT
        self.next_address = SEGMENT_ALIGNMENT
        self.blocks = self.segments = self.lanes = self.slots = 1
        self.cells = NODE_CELLS
        self.stride = self.point_end = 1
        self.make_room()

    def make_room(
        self,
        blocks: int = 0,
        segments: int = 0,
        slots: int = 0,
        lanes: int = 0,
        nodes: int = 0,
        own: int = 0,
    ) -> None:
        """Grow the tables so that they take this many more rows, and one more event."""
        self.paused = True  # until the tables are whole, whatever interrupts this
        layout = self.layout
        share, spare = 1 + layout.burst, layout.spare_rows
        self.block_rows = self.grow("block", (self.blocks + blocks + 1) * share + spare)
        self.block_limit = (self.block_rows - spare) // share
        if layout.block_words:
            self.grow("block word", layout.block_words * self.block_rows)
        if layout.tables:
            self._grow_own((self.table_used + own + 1) * share + spare)
            self.table_limit[:] = (self.table_rows - spare) // share - 1
        self.segment_rows = self.grow("segment", self.segments + segments + 1 + SPARE_ROWS)
        if self.addresses != RISING:  # a segment has a gap on each side at most
            self.grow("gap", 2 * self.segment_rows)
        self.cell_rows = self.grow("cell", self.cells + (nodes + 1 + SPARE_ROWS) * NODE_CELLS)
        self.slot_rows = self.grow("slot", self.slots + slots)
        self.lane_rows = self.grow("lane", self.lanes + lanes)
        self.grow("lane word", layout.lane_words * self.lane_rows)
        pools = self.grow("pool", self.pools_per_lane * self.lane_rows or layout.pools)
        self.grow("word", pools << (BIN_BITS - 6))
        self.grow("bin", pools << BIN_BITS)
        if self.next_address > ADDRESS_LIMIT:
            self._renumber()
        self.paused = 0

    def grow(self, table: str, rows: int) -> int:
        """Give a table at least that many rows, and return how many it has."""
        have = self.rows.get(table, 1)
        if rows <= have:
            return have
        if rows > _MAX_ROWS:
            raise StateError(f"the {table} table is at its limit of {_MAX_ROWS:,} rows")
        rows = min(max(rows, 2 * have), _MAX_ROWS)
        own = [name for name in _COLUMNS[table] if name != "tie" or self.own_ties]
        olds = [getattr(self, name) for name in own]
        news = new_columns(rows, [old.dtype for old in olds])
        for name, old, new in zip(own, olds, news, strict=True):
            new[:have] = old[:have]
            setattr(self, name, new)
        if table == "block":
            self._set_aliases()
        self.rows[table] = rows  # last, should Ctrl-C come between
        return rows

    def _set_aliases(self) -> None:
        self.position = self.tie if self.layout.ties_as_addresses else self.address
        if not self.own_ties:
            self.tie = self.address

    def _grow_own(self, least: np.ndarray) -> None:
        """Give each of the policy's tables at least that many rows."""
        have, widths = self.table_rows, 1 + self.table_width
        if (least <= have).all():
            return
        rows = np.where(least <= have, have, np.maximum(least, 2 * have))
        starts = np.cumsum(rows * widths) - rows * widths
        self.table_words = int(rows @ widths)
        data = np.zeros(max(self.table_words, len(self.table_data)), int64)
        for old, new, words in zip(self.table_start, starts, have * widths, strict=True):
            data[new : new + words] = self.table_data[old : old + words]
        self.table_data, self.table_start, self.table_rows = data, starts, rows
        self.rows["table word"] = len(data)

    def _renumber(self) -> None:
        """Close up the addresses that will never be used again, before they run out."""
        live, gaps = np.flatnonzero(self.segment_first != NONE), slice(self.gaps)
        spans = np.maximum(self.segment_size[live], self.segment_span[live])
        spans = np.append(spans + -spans % SEGMENT_ALIGNMENT, self.gap_size[gaps])
        starts = np.append(self.segment_address[live], self.gap_address[gaps])
        if spans.sum() > ADDRESS_LIMIT // 2:
            raise StateError("the simulated address space is full of reservations")
        order = np.argsort(starts)
        starts, spans = np.append(0, starts[order]), np.append(0, spans[order])
        first = SEGMENT_ALIGNMENT + MIDDLE_ADDRESS * (self.addresses != RISING)

        def moved(old: np.ndarray) -> np.ndarray:
            """One that divides two nodes of a B-tree may lie in what is closed up."""
            at = np.searchsorted(starts, old, "right") - 1
            return first + (np.cumsum(spans) - spans)[at] + np.minimum(old - starts[at], spans[at])

        shift, cells = np.zeros(self.segment_rows, int64), np.flatnonzero(self.cell_size)
        shift[live] = moved(self.segment_address[live]) - self.segment_address[live]
        if not self.layout.ties_as_addresses:
            self.cell_address[cells] = moved(self.cell_address[cells])
        self.gap_address[gaps] = moved(self.gap_address[gaps])
        self.segment_address[:] += shift
        if not self.system:
            self.segment_base[:] += shift
        self.address[:] += shift[self.segment]
        holes = self.state == HOLE
        self.rank[holes] = self.address[holes]
        self.next_address = SEGMENT_ALIGNMENT + int(spans.sum())

    def live_rows(self) -> np.ndarray:
        """The rows of all blocks and holes, by segment number and then address."""
        rows = np.flatnonzero(self.state[: self.blocks] != INVALID)
        return rows[np.lexsort((self.address[rows], self.segment_number[self.segment[rows]]))]

    def block_table(self, rows: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """A copy of the blocks and holes as columns. `rows` are `live_rows`, if at hand."""
        rows = self.live_rows() if rows is None else rows
        segments, state = self.segment[rows], self.state[rows]
        return {
            "segment": self.segment_number[segments],
            "offset": self.address[rows] - self.segment_address[segments],
            "size": self.size[rows],
            "requested": self.request[rows] * np.isin(state, (USED, HUGE)),
            "state": np.array(STATE_NAMES)[state],
            "index": self.segment_index[segments],
        }

    def expect(self, events: int) -> None:
        """Before the first event, give the timeline the stride that it would end with.

        With `NO_LIMIT` it has one point, which is quicker and still has the peaks.
        """
        self.stride = self.point_end = 1 << (events // TIMELINE_POINTS).bit_length()

    def system_calls(self) -> int:
        """How often the heap has got memory from the system, or given it back."""
        return self.system_allocations + self.system_frees

    def peaks(self) -> tuple[int, int, int]:
        """The most bytes requested, allocated and reserved so far."""
        levels = self.timeline[: 3 * self.point + 3]
        highs = levels.reshape(-1, 3).T.copy().max(axis=1) if self.point else levels
        requested, allocated, reserved = highs.tolist()
        return requested, allocated, max(reserved, self.reserved)


@inlined
def pause(heap: Heap) -> None:
    """Return to Python after the present event."""
    heap.paused = True
    heap.stop = 0


_COLUMNS: dict[str, list[str]] = {}
for _name, _field in Heap.fields.items():
    if isinstance(_field, Column):
        _COLUMNS.setdefault(_field.table, []).append(_name)

HEAP = Heap.numba_type

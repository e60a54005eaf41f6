"""Getting memory from the system and giving it back.

The simulated system gives rising addresses or the CUDA driver's, and refuses when reserved bytes
would pass the capacity. A heap with a `System` attached also asks that, during the allocation.
"""

from jitalloc.compiled.jit import call_c, kernel, out_of_line
from jitalloc.engine.blocks import (
    init_block,
    is_free,
    is_whole,
    recycle,
    round_up,
    shelve,
)
from jitalloc.engine.driver import free_addresses, take_addresses
from jitalloc.engine.heap import (
    ADDRESS_LIMIT,
    FREE,
    HOLE,
    MAX_REFUSALS,
    NONE,
    RISING,
    SEGMENT_ALIGNMENT,
    SPARE_ROWS,
    Heap,
    pause,
)
from jitalloc.engine.index import unindex
from jitalloc.errors import ArgumentError, StateError
from jitalloc.units import MAX_SIZE

GET, GIVE_BACK, RESERVE, MAP, UNMAP = range(5)

_MAX_SEGMENT = 8 * MAX_SIZE


@kernel
def _agrees(heap: Heap, call: int, segment: int, size: int) -> bool:
    if heap.system == 0:
        return True
    heap.agreed = False
    call_c(heap.system, call, segment, size)
    return heap.agreed != 0


@kernel
def _has_room(heap: Heap, size: int) -> bool:
    if heap.reserved + size <= heap.capacity:
        return True
    if heap.reserved + size < heap.least_refused:
        heap.least_refused, at = heap.reserved + size, heap.refusals
        if at < MAX_REFUSALS:
            heap.refused_at[at], heap.refused_below[at] = heap.event, heap.least_refused
            heap.refusals += 1
    return False


@kernel
def _count(heap: Heap, segment: int, change: int) -> None:
    heap.segment_held[segment] += change
    heap.reserved += change
    heap.high_reserved = max(heap.high_reserved, heap.reserved)
    heap.system_allocations += change > 0
    heap.system_frees += change < 0


@kernel
def _new_segment(heap: Heap, call: int, pool: int, size: int, span: int) -> int:
    """The one block of a new segment, or NONE."""
    out_of_line()
    if size <= 0:
        raise ArgumentError("a segment must have at least one byte")
    spare = heap.spare_segment_count
    segment = heap.spare_segments[spare - 1] if spare else heap.segments
    if segment == heap.segment_rows:
        raise StateError("one event made more segments than the table keeps spare rows for")
    heap.segment_base[segment] = heap.next_address
    if span > _MAX_SEGMENT or not _agrees(heap, call, segment, span):
        return NONE
    if spare:
        heap.spare_segment_count -= 1
    else:
        heap.segments += 1
    if heap.addresses == RISING:
        address = heap.segment_base[segment] if heap.follow_system else heap.next_address
        heap.next_address += round_up(span, SEGMENT_ALIGNMENT)
    else:
        address = take_addresses(heap, segment, round_up(span, SEGMENT_ALIGNMENT))
        heap.segment_base[segment] = address
    if heap.segments + SPARE_ROWS >= heap.segment_rows or heap.next_address > ADDRESS_LIMIT:
        pause(heap)
    block = init_block(heap, FREE if call == GET else HOLE, segment, address, size, NONE, NONE)
    heap.segment_first[segment] = block
    heap.segment_pool[segment] = pool
    heap.segment_number[segment] = heap.segments_made
    heap.segment_address[segment] = address
    heap.segment_size[segment], heap.segment_span[segment] = size, span
    heap.segment_expandable[segment] = call == RESERVE
    heap.segments_made += 1
    return block


@kernel
def get_block(heap: Heap, pool: int, size: int, span: int = 0) -> int:
    """Ask the system for a segment. Return its one free block, not yet indexed, or NONE.

    The segment can be extended to `span` bytes. Only its size counts as reserved, but a `System`
    is asked for the whole span at once.
    """
    out_of_line()
    if not _has_room(heap, size):
        return NONE
    block = _new_segment(heap, GET, pool, size, max(size, span))
    if block != NONE:
        _count(heap, heap.segment[block], size)
    return block


@kernel
def get_segment(heap: Heap, pool: int, size: int) -> int:
    """Ask the system for a segment. Return its one free block, indexed in `pool`, or NONE."""
    out_of_line()
    block = get_block(heap, pool, size)
    if block != NONE:
        shelve(heap, block)
    return block


@kernel
def extend(heap: Heap, block: int, change: int) -> bool:
    """Move the end of a segment, and so of its last block, by `change` bytes either way.

    The block must not be indexed, and must keep a byte. Returns False, and changes nothing, if the
    segment would outgrow its span or the system refuses.
    """
    out_of_line()
    segment = heap.segment[block]
    if heap.right[block] != NONE or heap.bin[block] or heap.segment_expandable[segment]:
        raise StateError("only the last block of a plain segment can be extended, while unindexed")
    if heap.size[block] + change <= 0:
        raise ArgumentError("a block must keep at least one byte")
    if change > 0 and heap.segment_size[segment] + change > heap.segment_span[segment]:
        return False
    if change > 0 and not _has_room(heap, change):
        return False
    heap.size[block] += change
    heap.segment_size[segment] += change
    _count(heap, segment, change)
    return True


@kernel
def give_back(heap: Heap, block: int) -> None:
    """Return the segment that this block covers to the system."""
    out_of_line()
    if not is_whole(heap, block):
        raise StateError("only a block that covers its segment can be given back")
    if heap.bin[block]:
        unindex(heap, block)
    segment = heap.segment[block]
    _agrees(heap, GIVE_BACK, segment, heap.segment_held[segment])
    _count(heap, segment, -heap.segment_held[segment])
    if heap.addresses != RISING:
        free_addresses(heap, segment, round_up(heap.segment_span[segment], SEGMENT_ALIGNMENT))
    recycle(heap, block)
    heap.segment_first[segment] = NONE
    heap.spare_segments[heap.spare_segment_count] = segment
    heap.spare_segment_count += 1


@kernel
def reserve_addresses(heap: Heap, pool: int, size: int) -> int:
    """Make an expandable segment, which costs nothing. Return its one hole, not yet indexed."""
    return _new_segment(heap, RESERVE, pool, size, size)


@kernel
def map_pages(heap: Heap, segment: int, size: int) -> bool:
    """Ask the system for memory to put in an expandable segment."""
    if not _has_room(heap, size) or not _agrees(heap, MAP, segment, size):
        return False
    _count(heap, segment, size)
    return True


@kernel
def unmap_pages(heap: Heap, segment: int, size: int) -> None:
    _agrees(heap, UNMAP, segment, size)
    _count(heap, segment, -size)


@kernel
def pop_touched(heap: Heap) -> int:
    """Take a segment off `heap.touched`, which must hold one: see `heap.touched_count`."""
    heap.touched_count -= 1
    segment = heap.touched[heap.touched_count]
    heap.segment_touched[segment] = False
    return segment


@kernel
def is_idle(heap: Heap, segment: int) -> bool:
    """Whether a segment is one free block."""
    return is_free(heap, heap.segment_first[segment]) and is_whole(
        heap, heap.segment_first[segment]
    )


@kernel
def list_idle(heap: Heap) -> int:
    """Leave just the idle segments in `heap.touched`, and return how many there are."""
    kept = 0
    for at in range(heap.touched_count):
        segment = heap.touched[at]
        heap.segment_touched[segment] = is_idle(heap, segment)
        heap.touched[kept] = segment
        kept += heap.segment_touched[segment]
    heap.touched_count = kept
    return kept


@kernel
def release_idle(heap: Heap) -> None:
    """Give back every idle segment. Costs O(1) for each free since the last call."""
    out_of_line()
    while heap.touched_count:
        segment = pop_touched(heap)
        if is_idle(heap, segment):
            give_back(heap, heap.segment_first[segment])

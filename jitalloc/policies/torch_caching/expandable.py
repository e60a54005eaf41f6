"""Expandable segments: reserved addresses, into which memory is mapped a page at a time."""

from jitalloc.compiled.jit import inlined, kernel
from jitalloc.kit import (
    FREE,
    HOLE,
    NONE,
    Heap,
    best_fit,
    coalesce,
    first_from,
    give_back,
    index,
    index_ranked,
    is_free,
    is_whole,
    map_pages,
    next_fit,
    offset_of,
    out_of_line,
    reserve_addresses,
    round_up,
    shelve,
    split,
    unindex,
    unmap_pages,
)
from jitalloc.policies.model import Settings
from jitalloc.policies.torch_caching import stats
from jitalloc.policies.torch_caching.pools import HOLES, SMALL_SEGMENT, is_large, renumber


@inlined
def _page(settings: Settings, pool: int) -> int:
    return settings.large_segment if is_large(pool) else SMALL_SEGMENT


@kernel
def index_hole(heap: Heap, pool: int, hole: int) -> None:
    """A pool keeps its holes in address order."""
    out_of_line()
    heap.state[hole] = HOLE
    index_ranked(heap, pool + HOLES, hole, 1, heap.address[hole])


@inlined
def _reach(heap: Heap, block: int) -> int:
    right = heap.right[block]
    return heap.size[block] + (heap.size[right] if heap.state[right] == HOLE else 0)


@kernel
def least_reach(heap: Heap, block: int) -> int:
    """Walk up the fit order for as long as each block could grow less than the one before."""
    out_of_line()
    while heap.state[heap.right[block]] == HOLE:  # else no later block has a smaller reach
        following = next_fit(heap, block)
        if following == NONE or _reach(heap, following) >= _reach(heap, block):
            break
        block = following
    return block


@kernel
def grow(heap: Heap, settings: Settings, pool: int, size: int) -> int:
    """Map pages until a free block has `size` bytes. A failure undoes nothing."""
    out_of_line()
    block = _first_run(heap, pool, size)
    if block == NONE:
        block = reserve_addresses(heap, pool, round_up(settings.reservation, _page(settings, pool)))
        if block == NONE:
            return NONE
        renumber(heap, settings, block)
        index_hole(heap, pool, block)
    if heap.state[block] == HOLE:
        block = _map(heap, settings, pool, block, size)
    while block != NONE and heap.size[block] < size:
        block = _map(heap, settings, pool, heap.right[block], size - heap.size[block])
    return block


@kernel
def _first_run(heap: Heap, pool: int, size: int) -> int:
    """The start of the first stretch of free blocks and holes that spans `size` bytes."""
    hole = first_from(heap, pool + HOLES, 1)
    while hole != NONE:
        first = block = heap.left[hole] if is_free(heap, heap.left[hole]) else hole
        span = 0
        while span < size and (is_free(heap, block) or heap.state[block] == HOLE):
            span += heap.size[block]
            block = heap.right[block]
        if span >= size:
            return first
        hole = next_fit(heap, hole)
    return NONE


@kernel
def _map(heap: Heap, settings: Settings, pool: int, hole: int, size: int) -> int:
    """Map the front of a hole. Return the free block that this makes or enlarges, or NONE."""
    out_of_line()
    size = min(heap.size[hole], round_up(size, _page(settings, pool)))
    if hole == NONE or not map_pages(heap, heap.segment[hole], size):
        return NONE
    stats.count_pages(settings, pool, size)
    unindex(heap, hole)
    rest = split(heap, hole, size)
    if rest != NONE:
        renumber(heap, settings, rest)
        index_hole(heap, pool, rest)
    block = _become(heap, settings, hole, FREE)
    shelve(heap, block)
    return block


@kernel
def _become(heap: Heap, settings: Settings, block: int, state: int) -> int:
    """Change a block's state and merge it with buddies of that state. Its number survives."""
    out_of_line()
    heap.state[block] = state
    merged = coalesce(heap, block, state)
    if settings.serial:
        heap.tie[merged] = heap.tie[block]
    return merged


@kernel
def unmap_free_pages(heap: Heap, settings: Settings, pool: int) -> None:
    """Unmap every page that lies wholly inside one of the pool's free blocks."""
    out_of_line()
    page = _page(settings, pool)
    block = best_fit(heap, pool, page)
    while block != NONE:
        following, offset = next_fit(heap, block), offset_of(heap, block)
        lead = round_up(offset, page) - offset
        size = (heap.size[block] - lead) // page * page
        if size > 0 and heap.segment_expandable[heap.segment[block]]:
            _unmap(heap, settings, pool, block, lead, size)
        block = following


@kernel
def _unmap(heap: Heap, settings: Settings, pool: int, block: int, lead: int, size: int) -> None:
    unmap_pages(heap, heap.segment[block], size)
    stats.count_pages(settings, pool, -size)
    unindex(heap, block)
    before, pages = (block, split(heap, block, lead)) if lead else (NONE, block)
    if settings.serial:
        heap.tie[pages] = heap.tie[block]
    for piece in (before, split(heap, pages, size)):
        if piece != NONE:
            renumber(heap, settings, piece)
            index(heap, pool, piece)
    hole = _become(heap, settings, pages, HOLE)
    if is_whole(heap, hole):
        give_back(heap, hole)
    else:
        index_hole(heap, pool, hole)

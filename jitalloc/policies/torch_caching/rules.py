"""Rounding, search, split, and the steps taken when the search finds nothing."""

from jitalloc.compiled.jit import inlined, kernel
from jitalloc.kit import (
    HOLE,
    NO_LIMIT,
    NONE,
    USED,
    Heap,
    best_fit,
    coalesce,
    get_block,
    give_back,
    home,
    index,
    is_idle,
    largest,
    list_idle,
    mark_free,
    out_of_line,
    pool_of,
    pop_touched,
    rarely,
    round_up,
    shelve,
    split,
    touch,
    unindex,
)
from jitalloc.policies.model import Settings
from jitalloc.policies.torch_caching import expandable, stats
from jitalloc.policies.torch_caching.pools import (
    LARGE_SIZE,
    POOLS_PER_LANE,
    SMALL_SEGMENT,
    SMALL_SIZE,
    UNIT,
    is_large,
    is_listed,
    pool_for,
    private_pool,
    renumber,
)
from jitalloc.policies.torch_caching.rounding import rounded
from jitalloc.units import MiB

_REJECTED = -1


@inlined
def allocate(heap: Heap, settings: Settings, request: int, lane: int) -> int:
    padded = request + settings.padding
    size = rounded(padded, settings.divides, settings.divisions, settings.least_divisions)
    pool = pool_for(lane, size)
    if rarely(settings.collects != 0):
        settings.clock += is_large(pool) and not private_pool(heap, pool)
    block = _search(heap, settings, pool, size)
    if rarely(block == NONE):
        block = _get_memory(heap, settings, pool, size)
        if block == NONE:
            return NONE
        pool = pool_of(heap, block)

    slack = _most_slack(heap, settings, pool, size)
    if rarely(settings.counting != 0):
        stats.count_allocation(heap, settings, block, request, size, slack)
    unindex(heap, block)
    heap.state[block] = USED
    rest = split(heap, block, size, slack)
    if rest != NONE:
        if rarely(settings.serial != 0):
            heap.tie[rest] = heap.tie[block]
            renumber(heap, settings, block)
        index(heap, pool, rest)
    return block


@inlined
def free(heap: Heap, settings: Settings, block: int) -> None:
    mark_free(heap, block)
    if rarely(settings.counting != 0):
        stats.count_free(heap, settings, block)
    pool, merged = home(heap, block), coalesce(heap, block)
    if rarely(settings.serial | settings.collects != 0):
        heap.segment_stamp[heap.segment[merged]] = settings.clock
        if settings.serial:
            heap.tie[merged] = heap.tie[block]
    index(heap, pool, merged)


@inlined
def _search(heap: Heap, settings: Settings, pool: int, size: int) -> int:
    block = best_fit(heap, pool, size)
    if rarely(settings.expandable != 0) and block != NONE:
        block = expandable.least_reach(heap, block)
    if rarely(heap.size[block] >= settings.max_split) and (
        size < settings.max_split or heap.size[block] >= size + settings.slack
    ):
        return NONE
    return block


@inlined
def _most_slack(heap: Heap, settings: Settings, pool: int, size: int) -> int:
    """The most bytes that a block keeps beyond `size` rather than be split."""
    if rarely(settings.no_split != 0) and is_listed(private_pool(heap, pool), settings.no_split):
        return NO_LIMIT
    if rarely(size >= settings.max_split) and not settings.expandable:
        return NO_LIMIT
    return SMALL_SIZE if is_large(pool) > settings.expandable else UNIT - 1


@kernel
def _get_memory(heap: Heap, settings: Settings, pool: int, size: int) -> int:
    out_of_line()
    if settings.collects:
        _collect(heap, settings)
    block = _attempt(heap, settings, pool, size)
    if block == NONE and settings.use_on_oom:
        block = _borrow(heap, settings, pool, size)
    if block == NONE and _release_oversize(heap, settings, pool, size):
        block = _attempt(heap, settings, pool, size)
    if block == NONE:
        heap.retries += 1
        release(heap, settings, 0)
        block = _attempt(heap, settings, pool, size)
    settings.rejections += block == _REJECTED
    return max(block, NONE)


@kernel
def segment_size(large_segment: int, size: int) -> int:
    if size <= SMALL_SIZE:
        return SMALL_SEGMENT
    return large_segment if size < LARGE_SIZE else round_up(size, 2 * MiB)


@kernel
def _attempt(heap: Heap, settings: Settings, pool: int, size: int) -> int:
    out_of_line()
    wanted = segment_size(settings.large_segment, size)
    if heap.reserved + wanted > settings.limit:
        return NONE
    if heap.reserved + wanted > settings.reject_above:
        return _REJECTED
    if settings.expandable:
        return expandable.grow(heap, settings, pool, size)
    block = get_block(heap, pool, wanted)
    if block != NONE:
        stats.count_segment(settings, pool, wanted)
        renumber(heap, settings, block)
        shelve(heap, block)
    return block


@kernel
def _borrow(heap: Heap, settings: Settings, pool: int, size: int) -> int:
    """Search the private pools that lend their blocks, on the same stream."""
    if private_pool(heap, pool) or settings.expandable:
        return NONE
    stream = heap.lane_stream[pool // POOLS_PER_LANE]
    for lane in range(heap.lanes):
        if heap.lane_stream[lane] == stream and is_listed(
            heap.lane_pool[lane], settings.use_on_oom
        ):
            block = _search(heap, settings, pool_for(lane, size), size)
            if block != NONE:
                return block
    return NONE


@kernel
def _drop(heap: Heap, settings: Settings, block: int) -> None:
    out_of_line()
    stats.count_segment(settings, pool_of(heap, block), -heap.size[block])
    give_back(heap, block)


@kernel
def release(heap: Heap, settings: Settings, lane: int) -> None:
    """`empty_cache()`. A release that names a private pool says that nothing refers to it now."""
    out_of_line()
    settings.releases += 1
    if heap.lane_pool[lane]:
        for other in range(heap.lanes):
            heap.lane_flags[other] |= heap.lane_pool[other] == heap.lane_pool[lane]
        for segment in range(1, heap.segments):
            touch(heap, segment)
    while heap.touched_count:
        segment = pop_touched(heap)
        pool = heap.segment_pool[segment]
        if private_pool(heap, pool) and not heap.lane_flags[pool // POOLS_PER_LANE]:
            continue
        if heap.segment_expandable[segment]:
            expandable.unmap_free_pages(heap, settings, pool)
        elif is_idle(heap, segment):
            _drop(heap, settings, heap.segment_first[segment])


@kernel
def _release_oversize(heap: Heap, settings: Settings, pool: int, size: int) -> bool:
    if settings.max_split == NO_LIMIT or settings.expandable:
        return False
    wanted = max(size, settings.max_split)
    block = best_fit(heap, pool, wanted)
    if block == NONE:
        block = largest(heap, pool)
    # Only a recorded start can hold an oversize block that is not whole.
    while heap.size[block] >= settings.max_split and is_idle(heap, heap.segment[block]):
        wanted -= heap.size[block]
        _drop(heap, settings, block)
        if wanted <= 0:
            return True
        block = largest(heap, pool)
    return False


@kernel
def _collect(heap: Heap, settings: Settings) -> None:
    """Drop the idle large segments of at least the mean age, until little enough is reserved."""
    while heap.reserved > settings.floor:
        listed, count, stamps = list_idle(heap), 0, 0
        for at in range(listed):
            if _is_collectable(heap, heap.touched[at]):
                count += 1
                stamps += heap.segment_stamp[heap.touched[at]]
        if count == 0:
            return
        for at in range(listed):
            segment = heap.touched[at]
            if _is_collectable(heap, segment) and heap.segment_stamp[segment] * count <= stamps:
                _drop(heap, settings, heap.segment_first[segment])


@kernel
def _is_collectable(heap: Heap, segment: int) -> bool:
    pool = heap.segment_pool[segment]
    return is_large(pool) == 1 and not private_pool(heap, pool)


@kernel
def start(heap: Heap, settings: Settings) -> None:
    """Take over the blocks of a recorded start, whose serial numbers are their rows."""
    out_of_line()
    if settings.serial:
        settings.serial = heap.blocks
    for block in range(1, heap.blocks):
        if heap.state[block] == HOLE:
            expandable.index_hole(heap, pool_of(heap, block), block)
        else:
            stats.count_existing(heap, settings, block)

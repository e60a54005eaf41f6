"""Memory from the system: arenas and their heaps, mappings, and trimming."""

from jitalloc.compiled.jit import inlined, kernel
from jitalloc.kit import (
    FREE,
    HUGE,
    NONE,
    OVERHEAD,
    USED,
    Heap,
    absorb,
    extend,
    get_block,
    give_back,
    is_free,
    offset_of,
    out_of_line,
    round_up,
    split,
)
from jitalloc.policies.glibc.layout import (
    ARENA,
    MAX_HEAP,
    MAX_MMAP_THRESHOLD,
    MIN_CHUNK,
    MIN_HEAP,
    NEXT_ARENA,
    NO_ARENA,
    OVERLAP,
    OWN_ARENA,
    PAGE,
    TOP,
)
from jitalloc.policies.glibc.lists import unlink
from jitalloc.policies.model import Settings
from jitalloc.units import MAX_SIZE, GiB

HEAP_HEADER = 48
_ARENA_HEADER, _ARENA_ROOM = 2256, 2264
"""Where the first chunk of an arena's first heap lies, and the bytes that glibc asks for there."""
_BRK_SPAN = 8 * MAX_SIZE
_MAPPING_SPAN = 256 * GiB
"""A mapping that outgrows this is copied, as it is when `mremap` fails."""


@kernel
def _new_segment(heap: Heap, arena: int, size: int, span: int) -> int:
    chunk = get_block(heap, 0, size, span)
    heap.segment_stamp[heap.segment[chunk]] = arena
    return chunk


@kernel
def attach(heap: Heap, settings: Settings, thread: int, request: int) -> int:
    """Give a thread its arena, and return that. `request` sizes the first heap of a new one."""
    out_of_line()
    words, arena, main = heap.lane_state, thread + OWN_ARENA, settings.main_arena
    if main == NO_ARENA:
        settings.main_arena = settings.next_shared = words[arena + NEXT_ARENA] = arena
        settings.arenas = 1
    elif settings.arenas >= settings.arena_max:
        arena = settings.next_shared
        settings.next_shared = words[arena + NEXT_ARENA]
    else:
        request = request if _ARENA_ROOM + request <= MAX_HEAP else 0
        if not new_heap(heap, settings, arena, _ARENA_ROOM + request, NONE):
            return NO_ARENA
        words[arena + NEXT_ARENA], words[main + NEXT_ARENA] = words[main + NEXT_ARENA], arena
        settings.arenas += 1
    words[thread + ARENA] = arena
    return arena


@kernel
def new_heap(heap: Heap, settings: Settings, arena: int, size: int, old_top: int) -> bool:
    """Give an arena a heap for `size` bytes, whose chunk becomes the top."""
    out_of_line()
    if size > MAX_HEAP:
        return False
    size = round_up(min(max(size + settings.top_pad, MIN_HEAP), MAX_HEAP), PAGE)
    header = _new_segment(heap, arena, size, MAX_HEAP)
    if header == NONE:
        return False
    heap.lane_state[arena + TOP] = split(heap, header, HEAP_HEADER if old_top else _ARENA_HEADER)
    heap.state[header] = OVERHEAD
    heap.rank[header] = old_top and _fence(heap, old_top)  # the way back to the previous heap
    return True


@inlined
def _fence(heap: Heap, top: int) -> int:
    """End a heap with a chunk that is never free. What is left of its top is then in use."""
    rest, fence = heap.size[top] - MIN_CHUNK, top
    if rest >= MIN_CHUNK:
        heap.state[top], fence = USED, split(heap, top, rest)
    heap.state[fence] = OVERHEAD
    return fence


@kernel
def grow_main(heap: Heap, settings: Settings, lack: int) -> bool:
    arena, change = settings.main_arena, round_up(lack + settings.top_pad, PAGE)
    top = heap.lane_state[arena + TOP]
    if top != NONE:
        return extend(heap, top, change)
    heap.lane_state[arena + TOP] = top = _new_segment(heap, arena, change, _BRK_SPAN)
    return top != NONE


@kernel
def trim_top(heap: Heap, settings: Settings, arena: int, pad: int) -> None:
    top = heap.lane_state[arena + TOP]
    spare = (heap.size[top] - MIN_CHUNK - 1 - pad) & -PAGE
    # glibc compares the main top's -1 spare bytes as unsigned, and so grows a top of one chunk.
    if spare > 0 or (arena == settings.main_arena and heap.size[top] == MIN_CHUNK):
        extend(heap, top, -spare)


@kernel
def drop_empty_heaps(heap: Heap, settings: Settings, arena: int) -> None:
    """While the top is all of a heap that is not the arena's first, give that heap back."""
    out_of_line()
    while True:
        top = heap.lane_state[arena + TOP]
        if offset_of(heap, top) != HEAP_HEADER:
            return
        header = heap.left[top]
        fence = heap.rank[header]
        before = heap.left[fence] if is_free(heap, heap.left[fence]) else NONE
        room = MAX_HEAP - heap.segment_size[heap.segment[fence]]
        if heap.size[fence] + heap.size[before] + room < settings.top_pad + MIN_CHUNK + PAGE:
            return
        absorb(heap, header, top)
        give_back(heap, header)
        heap.state[fence] = FREE
        if before != NONE:
            unlink(heap, arena, before)
            absorb(heap, before, fence)
        heap.lane_state[arena + TOP] = before or fence


@kernel
def map_chunk(heap: Heap, settings: Settings, size: int) -> int:
    """A chunk that is a mapping of its own, or NONE."""
    out_of_line()
    chunk = _new_segment(heap, NO_ARENA, round_up(size + OVERLAP, PAGE), _MAPPING_SPAN)
    if chunk != NONE:
        heap.state[chunk] = USED
        settings.mappings += 1
    return chunk


@kernel
def map_directly(heap: Heap, size: int) -> int:
    """A mapping that the program makes itself. It is HUGE, and malloc knows nothing of it."""
    out_of_line()
    chunk = _new_segment(heap, NO_ARENA, round_up(size + OVERLAP, PAGE), 0)
    if chunk != NONE:
        heap.state[chunk] = HUGE
    return chunk


@kernel
def remap_chunk(heap: Heap, chunk: int, size: int) -> bool:
    lead = offset_of(heap, chunk)
    return extend(heap, chunk, round_up(lead + size + OVERLAP, PAGE) - lead - heap.size[chunk])


@kernel
def unmap_chunk(heap: Heap, settings: Settings, chunk: int) -> None:
    """Give a mapping back. Unless the thresholds are fixed, they rise to its size."""
    out_of_line()
    if heap.state[chunk] == HUGE:
        give_back(heap, chunk)
        return
    size, lead = heap.size[chunk], heap.left[chunk]
    if settings.thresholds_move and settings.mmap_threshold <= size < MAX_MMAP_THRESHOLD:
        settings.mmap_threshold, settings.trim_threshold = size, 2 * size
        settings.moved_by = heap.segment_number[heap.segment[chunk]]
    if lead != NONE:
        absorb(heap, lead, chunk)
    give_back(heap, lead or chunk)
    settings.mappings -= 1

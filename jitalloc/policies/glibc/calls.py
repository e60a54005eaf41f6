"""The calls that a program makes: malloc, calloc, memalign, free, realloc and malloc_trim."""

from jitalloc.compiled.jit import inlined, kernel
from jitalloc.kit import (
    CALLOC,
    MMAP,
    NONE,
    OVERHEAD,
    USED,
    Heap,
    absorb,
    alignment_of,
    call_of,
    highest_bit,
    is_free,
    offset_of,
    out_of_line,
    rarely,
    split,
)
from jitalloc.policies.glibc.allocate import allocate_chunk, cut_top
from jitalloc.policies.glibc.free import consolidate, free_beyond, free_chunk
from jitalloc.policies.glibc.layout import (
    ARENA,
    CACHE_LIMIT,
    HEADER,
    LANE_WORDS,
    MIN_CHUNK,
    NEXT_ARENA,
    NO_ARENA,
    arena_of,
    chunk_size,
    is_top,
)
from jitalloc.policies.glibc.lists import cache_get, unlink
from jitalloc.policies.glibc.system import attach, map_directly, remap_chunk, trim_top, unmap_chunk
from jitalloc.policies.model import Settings
from jitalloc.units import MAX_SIZE

_CACHE_REQUEST = 640


@inlined
def allocate(heap: Heap, settings: Settings, request: int, lane: int) -> int:
    thread, size = lane * LANE_WORDS, chunk_size(request)
    if rarely(call_of(heap) == MMAP):
        return map_directly(heap, request)
    if rarely(alignment_of(heap) > HEADER):
        return _allocate_aligned(heap, settings, thread, request, alignment_of(heap))
    _need_cache(heap, settings, thread)
    chunk = NONE if call_of(heap) == CALLOC else cache_get(heap, thread, size)
    return chunk or _from_own_arena(heap, settings, thread, size, request)


@inlined
def free(heap: Heap, settings: Settings, chunk: int, lane: int) -> None:
    thread, arena = lane * LANE_WORDS, arena_of(heap, chunk)
    if rarely(arena == NO_ARENA):
        unmap_chunk(heap, settings, chunk)
    else:
        _need_cache(heap, settings, thread)
        free_chunk(heap, settings, thread, arena, chunk)


@kernel
def resize(heap: Heap, settings: Settings, chunk: int, request: int, lane: int) -> int:
    """realloc, within the chunk's own arena. After NONE it falls back on malloc, as glibc does."""
    out_of_line()
    thread, arena, size = lane * LANE_WORDS, arena_of(heap, chunk), chunk_size(request)
    if arena == NO_ARENA:
        return chunk if remap_chunk(heap, chunk, size) else NONE
    _need_cache(heap, settings, thread)
    right, lack = heap.right[chunk], size - heap.size[chunk]
    spare = heap.size[right] if is_free(heap, right) else 0
    if lack > 0:
        if is_top(heap, right) and spare >= lack + MIN_CHUNK:
            absorb(heap, chunk, cut_top(heap, arena, lack))
        elif not is_top(heap, right) and spare >= lack:
            unlink(heap, arena, right)
            absorb(heap, chunk, right)
        else:
            moved = allocate_chunk(heap, settings, thread, arena, size)
            if moved != heap.right[chunk]:
                if moved != NONE:
                    free_chunk(heap, settings, thread, arena, chunk)
                return moved
            absorb(heap, chunk, moved)
    free_beyond(heap, settings, thread, arena, chunk, size)
    return chunk


@kernel
def release(heap: Heap, settings: Settings, lane: int) -> None:
    """`malloc_trim(0)`: consolidate every arena, and trim the main one."""
    out_of_line()
    arena = settings.main_arena or attach(heap, settings, lane * LANE_WORDS, 0)
    for _ in range(settings.arenas):
        consolidate(heap, arena)
        arena = heap.lane_state[arena + NEXT_ARENA]
    trim_top(heap, settings, settings.main_arena, 0)


@inlined
def _need_cache(heap: Heap, settings: Settings, thread: int) -> None:
    if rarely(heap.lane_state[thread + CACHE_LIMIT] == 0):
        _make_cache(heap, settings, thread)


@kernel
def _make_cache(heap: Heap, settings: Settings, thread: int) -> None:
    out_of_line()
    chunk = _from_own_arena(heap, settings, thread, chunk_size(_CACHE_REQUEST), _CACHE_REQUEST)
    if chunk != NONE:
        heap.state[chunk], heap.lane_state[thread + CACHE_LIMIT] = OVERHEAD, settings.cache_limit


@inlined
def _from_own_arena(heap: Heap, settings: Settings, thread: int, size: int, request: int) -> int:
    """A chunk from the thread's arena, or failing that from the main one."""
    arena = heap.lane_state[thread + ARENA] or attach(heap, settings, thread, request)
    chunk = NONE if arena == NO_ARENA else allocate_chunk(heap, settings, thread, arena, size)
    if rarely(chunk == NONE and arena != settings.main_arena):
        return allocate_chunk(heap, settings, thread, settings.main_arena, size)
    return chunk


@kernel
def _allocate_aligned(
    heap: Heap, settings: Settings, thread: int, request: int, alignment: int
) -> int:
    """memalign. Every segment is taken to start at a multiple of the alignment."""
    out_of_line()
    if alignment > MAX_SIZE:
        return NONE
    size, alignment = chunk_size(request), 2 << highest_bit(alignment - 1)
    room = alignment + MIN_CHUNK
    chunk = _from_own_arena(heap, settings, thread, chunk_size(size + room), request + room)
    if chunk == NONE:
        return NONE
    arena, skip = arena_of(heap, chunk), -(offset_of(heap, chunk) + HEADER) & (alignment - 1)
    if skip:
        lead, chunk = chunk, split(heap, chunk, skip if skip >= MIN_CHUNK else skip + alignment)
        heap.state[chunk] = USED
        if arena == NO_ARENA:
            heap.state[lead] = OVERHEAD
        else:
            free_chunk(heap, settings, thread, arena, lead)
    if arena != NO_ARENA and heap.size[chunk] > size + MIN_CHUNK:
        free_beyond(heap, settings, thread, arena, chunk, size)
    return chunk

"""The lists of chunks: thread caches, fast bins, the unsorted list, and small and large bins.

Caches and fast bins are stacks of CACHED chunks, linked by `next`. The others hold FREE chunks,
linked from front to back by `next` and `previous`, each with its list's number in `rank`. In a
list of large chunks the first of each size is also in a ring of sizes, by `lower` and `higher`,
which are glibc's `fd_nextsize` and `bk_nextsize`. Only a walk of that ring takes more than O(1),
and it covers part of a ring that glibc has too.
"""

from jitalloc.compiled.jit import inlined, kernel
from jitalloc.kit import CACHED, NONE, USED, Heap, lowest_bit, out_of_line
from jitalloc.policies.glibc.layout import (
    BACK,
    CACHE,
    CACHE_COUNT,
    CACHE_LIMIT,
    FAST,
    FIRST_LARGE,
    FRONT,
    LIST_MAP,
    MIN_LARGE,
    UNSORTED,
    WORD_MAP,
    large_bin_of,
    list_of,
)
from jitalloc.policies.model import Settings


@inlined
def push(heap: Heap, stack: int, chunk: int) -> None:
    heap.state[chunk] = CACHED
    heap.next[chunk], heap.lane_state[stack] = heap.lane_state[stack], chunk


@inlined
def pop(heap: Heap, stack: int) -> int:
    """The newest chunk of a stack that has one, now in use."""
    chunk = heap.lane_state[stack]
    heap.state[chunk], heap.lane_state[stack] = USED, heap.next[chunk]
    return chunk


@inlined
def fast_bin(arena: int, size: int) -> int:
    return arena + FAST + (size >> 4)


@inlined
def cache_has_room(heap: Heap, settings: Settings, thread: int, size: int) -> bool:
    return (
        size <= heap.lane_state[thread + CACHE_LIMIT]
        and heap.lane_state[thread + CACHE_COUNT + (size >> 4)] < settings.tcache_count
    )


@inlined
def cache_put(heap: Heap, thread: int, chunk: int) -> None:
    index = heap.size[chunk] >> 4
    heap.lane_state[thread + CACHE_COUNT + index] += 1
    push(heap, thread + CACHE + index, chunk)


@inlined
def cache_get(heap: Heap, thread: int, size: int) -> int:
    """The newest cached chunk of this size, or NONE."""
    stack = thread + CACHE + (size >> 4)
    if size > heap.lane_state[thread + CACHE_LIMIT] or heap.lane_state[stack] == NONE:
        return NONE
    heap.lane_state[thread + CACHE_COUNT + (size >> 4)] -= 1
    return pop(heap, stack)


@inlined
def _link(heap: Heap, arena: int, number: int, chunk: int, before: int, after: int) -> None:
    heap.rank[chunk], heap.previous[chunk], heap.next[chunk] = number, before, after
    heap.next[before] = heap.previous[after] = chunk
    if before == NONE:
        heap.lane_state[arena + FRONT + number] = chunk
    if after == NONE:
        heap.lane_state[arena + BACK + number] = chunk


@inlined
def put_unsorted(heap: Heap, arena: int, chunk: int) -> None:
    _link(heap, arena, UNSORTED, chunk, NONE, heap.lane_state[arena + FRONT + UNSORTED])


@inlined
def _join_sizes(heap: Heap, chunk: int, higher: int, lower: int) -> None:
    heap.higher[chunk], heap.lower[chunk] = higher, lower
    heap.lower[higher] = heap.higher[lower] = chunk


@inlined
def put_in_bin(heap: Heap, arena: int, chunk: int) -> None:
    """File a small chunk at the front of its list, and a large one in order of falling size."""
    words, size = heap.lane_state, heap.size[chunk]
    number = list_of(size)
    front, back = words[arena + FRONT + number], words[arena + BACK + number]
    before, after = NONE, front
    if front == NONE:
        words[arena + LIST_MAP + (number >> 6)] |= 1 << (number & 63)
        words[arena + WORD_MAP] |= 1 << (number >> 6)
        _join_sizes(heap, chunk, chunk, chunk)
    elif number >= FIRST_LARGE and size < heap.size[back]:
        _join_sizes(heap, chunk, heap.higher[front], front)
        before, after = back, NONE
    elif number >= FIRST_LARGE:
        while size < heap.size[after]:
            after = heap.lower[after]
        if size == heap.size[after]:  # it goes second among its equals
            heap.lower[chunk] = NONE
            before, after = after, heap.next[after]
        else:
            _join_sizes(heap, chunk, heap.higher[after], after)
            before = heap.previous[after]
    _link(heap, arena, number, chunk, before, after)


@inlined
def unlink(heap: Heap, arena: int, chunk: int) -> None:
    """Take a chunk out of the unsorted list or its bin."""
    words, number = heap.lane_state, heap.rank[chunk]
    before, after = heap.previous[chunk], heap.next[chunk]
    if before | after == NONE:
        words[arena + FRONT + number] = words[arena + BACK + number] = NONE
        bits = words[arena + LIST_MAP + (number >> 6)] & ~(1 << (number & 63))
        words[arena + LIST_MAP + (number >> 6)] = bits
        words[arena + WORD_MAP] &= ~((bits == 0) << (number >> 6))
        return
    heap.next[before], heap.previous[after] = after, before
    if before == NONE:
        words[arena + FRONT + number] = after
    if after == NONE:
        words[arena + BACK + number] = before
    if number >= FIRST_LARGE and heap.lower[chunk] != NONE:
        _leave_sizes(heap, chunk, after)


@inlined
def pop_unsorted(heap: Heap, arena: int, chunk: int) -> None:
    """`unlink`, for the back chunk of the unsorted list."""
    heap.lane_state[arena + BACK + UNSORTED] = before = heap.previous[chunk]
    heap.next[before] = NONE
    heap.lane_state[arena + FRONT + UNSORTED] *= before != NONE


@kernel
def _leave_sizes(heap: Heap, chunk: int, after: int) -> None:
    """The next chunk of the same size, if there is one, takes its place in the ring."""
    out_of_line()
    higher, lower = heap.higher[chunk], heap.lower[chunk]
    if heap.size[after] != heap.size[chunk]:
        heap.lower[higher], heap.higher[lower] = lower, higher
    elif lower == chunk:
        _join_sizes(heap, after, after, after)
    else:
        _join_sizes(heap, after, higher, lower)


@inlined
def best_in_bins(heap: Heap, arena: int, size: int) -> int:
    """Steps 5 and 6: a chunk of the smallest size that fits, or NONE.

    Of several alike, it is the second if they are in the request's own large bin, or else the last.
    """
    words, number = heap.lane_state, list_of(size)
    if number < FIRST_LARGE or heap.size[words[arena + FRONT + number]] < size:
        number = _next_list(heap, arena, number)
        if number == NONE:
            return NONE
    front, last = words[arena + FRONT + number], words[arena + BACK + number]
    if front == last or size < MIN_LARGE:
        return last
    first = heap.higher[front]
    while heap.size[first] < size:
        last, first = heap.previous[first], heap.higher[first]
    is_own_bin = first != last and large_bin_of(heap.size[first]) == large_bin_of(size)
    return heap.next[first] if is_own_bin else last


@inlined
def _next_list(heap: Heap, arena: int, number: int) -> int:
    """The next higher list that holds any, or NONE."""
    word = number >> 6
    bits = heap.lane_state[arena + LIST_MAP + word] & (-2 << (number & 63))
    if bits == 0:
        words = heap.lane_state[arena + WORD_MAP] & (-2 << word)
        if words == 0:
            return NONE
        word = lowest_bit(words)
        bits = heap.lane_state[arena + LIST_MAP + word]
    return 64 * word + lowest_bit(bits)

"""What a malloc trace says about an event beyond its size: the call, and an alignment.

A realloc is two events. For a policy that can resize, the first only sets the block aside as
cached, so the replay may stop between them.
"""

from jitalloc.compiled.jit import inlined
from jitalloc.engine.heap import CACHED, NONE, Heap
from jitalloc.engine.ops import REALLOC


@inlined
def call_of(heap: Heap) -> int:
    """`MALLOC`, `CALLOC`, `REALLOC` or `MMAP`, for the allocation being served."""
    return heap.event_call[heap.event & heap.call_mask]


@inlined
def alignment_of(heap: Heap) -> int:
    """The alignment that the allocation being served asks for; 0 if it asks for none."""
    return heap.event_alignment[heap.event & heap.alignment_mask]


@inlined
def is_realloc(heap: Heap, event: int) -> bool:
    return heap.event_call[event & heap.call_mask] == REALLOC


@inlined
def set_aside(heap: Heap, block: int, lane: int) -> None:
    """Keep the block of a realloc until the next event."""
    heap.resizing, heap.resizing_state, heap.resizing_lane = block, heap.state[block], lane
    heap.state[block] = CACHED


@inlined
def take_back(heap: Heap) -> int:
    """The block that was set aside, in use again."""
    block, heap.resizing = heap.resizing, NONE
    heap.state[block] = heap.resizing_state
    return block

"""How the index's pools are numbered, and what the rules need to know about each."""

from jitalloc.compiled.jit import inlined
from jitalloc.kit import Heap
from jitalloc.policies.model import Settings
from jitalloc.units import MiB

SMALL, LARGE = 0, 1
HOLES = 2
"""Added to a pool's number: where it keeps its holes."""
POOLS_PER_LANE = 4

UNIT = 512
SMALL_SIZE = 1 * MiB
SMALL_SEGMENT = 2 * MiB
LARGE_SIZE = 10 * MiB


@inlined
def pool_for(lane: int, size: int) -> int:
    return POOLS_PER_LANE * lane + (size > SMALL_SIZE)


@inlined
def is_large(pool: int) -> int:
    return pool & LARGE


@inlined
def private_pool(heap: Heap, pool: int) -> int:
    """The private pool that it is part of; 0 for the default pools."""
    return heap.lane_pool[pool >> 2]


@inlined
def is_listed(private: int, pools: int) -> bool:
    """Whether a private pool is in a set of them, given as a mask."""
    return private < 63 and (pools >> private) & 1 != 0


@inlined
def renumber(heap: Heap, settings: Settings, block: int) -> None:
    """Give a new block the next serial number, by which 2.12 breaks ties."""
    if settings.serial:
        heap.tie[block] = settings.serial
        settings.serial += 1

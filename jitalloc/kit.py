"""What a policy is made of: the engine's functions, for use inside `@njit` code.

Blocks and segments are row numbers, and `heap.size[block]` and the like are columns. As in C,
nothing checks that a row number is valid; `Allocator.check()` finds what a faulty policy broke.
"""

from jitalloc.engine.blocks import (
    coalesce,
    is_free,
    is_whole,
    mark_free,
    merge,
    offset_of,
    put_back,
    round_up,
    shelve,
    split,
    take,
    touch,
)
from jitalloc.engine.heap import FREE, NONE, USED
from jitalloc.engine.index import (
    best_fit,
    first_from,
    index,
    index_ranked,
    largest,
    next_fit,
    unindex,
)
from jitalloc.engine.segments import (
    get_block,
    get_segment,
    give_back,
    release_idle,
)

__all__ = [
    "FREE",
    "NONE",
    "USED",
    "best_fit",
    "coalesce",
    "first_from",
    "get_block",
    "get_segment",
    "give_back",
    "index",
    "index_ranked",
    "is_free",
    "is_whole",
    "largest",
    "mark_free",
    "merge",
    "next_fit",
    "offset_of",
    "put_back",
    "release_idle",
    "round_up",
    "shelve",
    "split",
    "take",
    "touch",
    "unindex",
]

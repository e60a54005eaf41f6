"""Two-level segregated fit, after Masmano, Ripoll, Crespo and Real (ECRTS 2004).

This is the variant that rounds the *search* up to the next list, so that any block found fits,
and splits the block at the request itself. Lists are last in, first out, and are kept as ranked
bins of the shared index.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from jitalloc.compiled.jit import highest_bit, inlined, rarely
from jitalloc.engine.blocks import coalesce, mark_free, round_up, split, touch
from jitalloc.engine.heap import NONE, USED, Heap
from jitalloc.engine.index import first_from, index_ranked, unindex
from jitalloc.engine.segments import get_block
from jitalloc.policies.model import Model, Settings
from jitalloc.policies.settings import size, whole
from jitalloc.units import MiB

POOL = 0


@inlined
def _list_width(settings: Settings, size: int) -> int:
    """The span of sizes that share a list with this one."""
    return 1 << max(highest_bit(size) - settings.second_level_bits, 0)


@inlined
def _push(heap: Heap, settings: Settings, block: int) -> None:
    size = heap.size[block]
    settings.pushes += 1
    index_ranked(heap, POOL, block, size & -_list_width(settings, size), -settings.pushes)


@inlined
def allocate(heap: Heap, settings: Settings, request: int, lane: int) -> int:
    size = round_up(max(request + heap.header, settings.min_block_size), settings.alignment)
    search = round_up(size, _list_width(settings, size))
    block = first_from(heap, POOL, search)
    if rarely(block == NONE):
        block = get_block(heap, POOL, round_up(max(search, settings.pool_size), settings.alignment))
        if block == NONE:
            return NONE
    else:
        unindex(heap, block)
    heap.state[block] = USED
    rest = split(heap, block, size, settings.min_block_size - 1)
    if rest != NONE:
        _push(heap, settings, rest)
    return block


@inlined
def free(heap: Heap, settings: Settings, block: int) -> None:
    mark_free(heap, block)
    touch(heap, heap.segment[block])
    _push(heap, settings, coalesce(heap, block))


class Tlsf(Model):
    name = "tlsf"
    refuses_cleanly = True
    allocate = staticmethod(allocate)
    free = staticmethod(free)
    settings = {
        "second_level_bits": whole(5, 0, 6),
        "alignment": size(8, least=1, power_of_two=True),
        "header_size": size(8),
        "min_block_size": size(32, least=1),
        "pool_size": size(64 * MiB, least=1),
    }

    def new_heap(self, values: Mapping[str, Any], capacity: int | None) -> Heap:
        heap = Heap(capacity)
        heap.header = -(-values["header_size"] // values["alignment"]) * values["alignment"]
        return heap

    def prepare(self, values: Mapping[str, Any], capacity: int | None) -> dict[str, Any]:
        return {**values, "pushes": 0}

    def candidates(self, values: Mapping[str, Any]) -> dict[str, Iterable[Any]]:
        return {
            "pool_size": [size * MiB for size in (1, 4, 16, 64, 256, 1024, 4096)],
            "second_level_bits": [4, 5, 6],
        }

    def unit(self, values: Mapping[str, Any]) -> int:
        return values["alignment"]

    def sized_for(self, values: Mapping[str, Any], capacity: int, whole: bool) -> dict[str, Any]:
        size = capacity if whole else min(capacity, 64 * MiB)
        return {"pool_size": size & -values["alignment"] or 1}

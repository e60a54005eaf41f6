"""The pool behind `cudaMallocAsync`, on one stream. docs/specs/cuda-async.md has the rules.

Its one segment spans all addresses. A recent block is `FREE`, and a general one is a `HOLE`. A page
that a general block shares with a neighbour is always mapped, so the pages' only state is a bitmap
of the *idle* ones: mapped, and wholly inside a general block.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jitalloc.compiled.jit import inlined, kernel
from jitalloc.kit import (
    FREE,
    HOLE,
    NONE,
    USED,
    Heap,
    absorb,
    best_fit,
    coalesce,
    highest_bit,
    index,
    map_pages,
    offset_of,
    rarely,
    reserve_addresses,
    round_up,
    split,
    unindex,
)
from jitalloc.policies.model import Layout, Model, Settings
from jitalloc.policies.settings import flag
from jitalloc.policies.traits import (
    Controls,
    InArena,
    Perturbation,
    Platform,
    Pools,
    Recorded,
    Shortcuts,
)
from jitalloc.units import MiB

_UNIT, _PAGE, _PAGES = 512, 32 * MiB, 1 << 18
"""The addresses end at 8 TiB."""
_RECENT, _GENERAL, _UNMAPPED = range(3)
"""The pools. A general block moves to the last when a search finds that it lacks a page."""
_OLDER, _NEWER = range(2)
"""The words of a recent block."""
_UNMEASURED = (
    "That holds whether the job synchronises never or after every free. What cudaMallocAsync does "
    "on a nearly full device has not been measured."
)
_SYNCHRONIZING = "how often the job synchronises, which a recording does not show"


@inlined
def _insert(heap: Heap, settings: Settings, pool: int, block: int) -> None:
    settings.insertions += 1
    heap.tie[block] = settings.insertions
    index(heap, pool, block)


@inlined
def _join_ages(heap: Heap, older: int, newer: int) -> None:
    """The list of recent blocks is a ring through row 0, whose older neighbour is the newest."""
    heap.block_data[2 * older + _NEWER], heap.block_data[2 * newer + _OLDER] = newer, older


@inlined
def _forget(heap: Heap, block: int) -> None:
    unindex(heap, block)
    _join_ages(heap, heap.block_data[2 * block + _OLDER], heap.block_data[2 * block + _NEWER])


@inlined
def _pages_in(heap: Heap, block: int) -> tuple[int, int]:
    """The range of those that lie wholly inside it."""
    start = offset_of(heap, block)
    return (start + _PAGE - 1) // _PAGE, (start + heap.size[block]) // _PAGE


@kernel
def _idle_among(settings: Settings, first: int, end: int, becomes: int) -> int:
    """Count the idle pages in a range, and then make all idle (1) or none (0), or leave them."""
    count = 0
    for page in range(first, end):
        word, bit = page >> 6, page & 63
        was = settings.idle[word] >> bit & 1
        count += was
        if becomes == 1 - was:
            settings.idle[word] ^= 1 << bit
            settings.idle_pages += 2 * becomes - 1
            settings.top_word = max(settings.top_word, word)
    return count


@kernel
def start(heap: Heap, settings: Settings) -> None:
    _insert(heap, settings, _UNMAPPED, reserve_addresses(heap, _RECENT, _PAGES * _PAGE))


@inlined
def allocate(heap: Heap, settings: Settings, request: int, lane: int) -> int:
    size = round_up(request, _UNIT)
    block = best_fit(heap, _RECENT, size)
    if rarely(block == NONE):
        return _from_general(heap, settings, size)
    older, newer = heap.block_data[2 * block + _OLDER], heap.block_data[2 * block + _NEWER]
    _forget(heap, block)
    heap.state[block] = USED
    rest = split(heap, block, size)
    if rest != NONE:
        _insert(heap, settings, _RECENT, rest)
        _join_ages(heap, older, rest)
        _join_ages(heap, rest, newer)
    return block


@kernel
def _mapped_fit(heap: Heap, settings: Settings, size: int) -> int:
    while True:
        block = best_fit(heap, _GENERAL, size)
        if block == NONE:
            return NONE
        first, end = _pages_in(heap, block)
        if (
            end - first <= settings.idle_pages
            and _idle_among(settings, first, end, -1) >= end - first
        ):
            return block
        unindex(heap, block)
        index(heap, _UNMAPPED, block)


@kernel
def _from_general(heap: Heap, settings: Settings, size: int) -> int:
    block = _mapped_fit(heap, settings, size)
    if block == NONE:
        flush(heap, settings, 0)
        block, other = best_fit(heap, _GENERAL, size), best_fit(heap, _UNMAPPED, size)
        if block == NONE or (
            other != NONE
            and (heap.size[other], heap.tie[other]) < (heap.size[block], heap.tie[block])
        ):
            block = other
        if block == NONE:
            return NONE
    first, end = _pages_in(heap, block)
    end = min(end, (offset_of(heap, block) + size + _PAGE - 1) // _PAGE)
    new = end - first - settings.idle_pages
    if new > 0 and not map_pages(heap, heap.segment[block], new * _PAGE):
        return NONE
    missing = end - first - _idle_among(settings, first, end, 0)
    for _ in range(min(missing, settings.idle_pages)):  # move the highest
        while settings.idle[settings.top_word] == 0:
            settings.top_word -= 1
        settings.idle[settings.top_word] ^= 1 << highest_bit(settings.idle[settings.top_word])
        settings.idle_pages -= 1
    unindex(heap, block)
    heap.state[block] = USED
    rest = split(heap, block, size)
    if rest != NONE:
        heap.state[rest] = HOLE
        _insert(heap, settings, _GENERAL, rest)
    return block


@inlined
def free(heap: Heap, settings: Settings, block: int) -> None:
    left, right = heap.left[block], heap.right[block]
    heap.state[block] = FREE
    if heap.state[right] == FREE:
        _forget(heap, right)
        absorb(heap, block, right)
    if heap.state[left] == FREE:
        _forget(heap, left)
        absorb(heap, left, block)
        block = left
    _insert(heap, settings, _RECENT, block)
    _join_ages(heap, heap.block_data[_OLDER], block)
    _join_ages(heap, block, NONE)
    if rarely(settings.always_synchronize):
        flush(heap, settings, 0)


@kernel
def flush(heap: Heap, settings: Settings, lane: int) -> None:
    """A release stands for a synchronisation, which flushes."""
    while heap.block_data[_OLDER] != NONE:
        block = heap.block_data[_OLDER]
        offset = offset_of(heap, block)
        first, end = offset // _PAGE, (offset + heap.size[block] + _PAGE - 1) // _PAGE
        _forget(heap, block)
        heap.state[block] = HOLE
        block = coalesce(heap, block, HOLE)
        inside, beyond = _pages_in(heap, block)
        _idle_among(settings, max(first, inside), min(end, beyond), 1)
        _insert(heap, settings, _GENERAL, block)


def _in_holes(heap: Heap, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bits = np.unpackbits(heap.settings_record[0]["idle"].view(np.uint8), bitorder="little")
    below = np.append(0, np.cumsum(bits, dtype=np.int64))
    offset = heap.address[rows] - heap.segment_address[heap.segment[rows]]
    first = -(-offset // _PAGE)
    end = np.maximum((offset + heap.size[rows]) // _PAGE, first)
    idle = (below[end] - below[first]) * _PAGE
    return heap.size[rows] - (end - first) * _PAGE + idle, idle


def _carried_state(heap: Heap) -> tuple[bytes, bytes]:
    """The idle pages, and the order of the recent blocks' ages by their places in the segment."""
    rows = heap.live_rows()
    place = np.zeros(heap.blocks, np.int64)
    place[rows] = np.arange(1, len(rows) + 1)
    older = heap.block_data[2 * rows[heap.state[rows] == FREE] + _OLDER]
    return heap.settings_record[0]["idle"].tobytes(), place[older].tobytes()


class CudaAsync(Model):
    name = "cuda-async"
    environment = r"(?i)cuda_?malloc_?async"
    settings = {"always_synchronize": flag(False)}
    start = staticmethod(start)
    allocate = staticmethod(allocate)
    free = staticmethod(free)
    release = staticmethod(flush)

    @classmethod
    def parse(cls, text: str) -> dict[str, Any]:
        """The other settings of a framework's line are for its own allocator."""
        return {} if re.search(cls.environment, text) else super().parse(text)

    def layout(self) -> Layout:
        return Layout(pools=3, own_ties=True, block_words=2)

    def prepare(self, capacity: int | None) -> dict[str, Any]:
        counters = dict.fromkeys(("insertions", "idle_pages", "top_word"), 0)
        return {**self.values, **counters, "idle": np.zeros(_PAGES // 64, np.int64)}

    def line(self, given: Mapping[str, Any], platform: Platform) -> str:
        return {
            "tensorflow": "TF_GPU_ALLOCATOR=cuda_malloc_async",
            "jax": "XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async",
        }.get(platform.framework, "PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync")

    def caveats(self, has_column: Callable[[str], bool], is_limited: bool) -> Sequence[str]:
        unknown = ["with several streams"] * has_column("stream") + ["at a limit"] * is_limited
        note = f"What cudaMallocAsync does {' or '.join(unknown)} has not been measured."
        return (note,) if unknown else ()

    def pools(self) -> Pools:
        return Pools(segment_excess=_PAGE, in_holes=_in_holes)

    def shortcuts(self) -> Shortcuts:
        return Shortcuts(_carried_state)

    def controls(self, platform: Platform) -> Controls:
        return Controls(costs={"allocator": _UNMEASURED})

    def perturbations(self, platform: Platform) -> Sequence[Perturbation]:
        if self.values["always_synchronize"]:
            return ()
        return (Perturbation(settings={"always_synchronize": True}, assumes=_SYNCHRONIZING),)

    def recorded(self) -> Recorded:
        return Recorded(ties_by_address=False)

    def in_arena(self) -> InArena:
        return InArena(obstacle="cuda-async cannot manage an Arena, since it moves pages")

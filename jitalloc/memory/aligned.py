"""Paddle's AlignedAllocator, over real memory."""

from typing import Any

from jitalloc.engine.blocks import skip_to_aligned
from jitalloc.errors import StateError
from jitalloc.memory.device import BYTE, Memory, address_of, as_bytes, view
from jitalloc.memory.system import NOT_LIVE, as_system
from jitalloc.policies.settings import ALIGNMENT
from jitalloc.units import Size, parse_size


class AlignedAllocator:
    """A system allocator, over another or over an arena, whose memory is aligned.

    `alignment` is a power of two. Errors of the underlying allocator are raised unchanged.
    """

    def __init__(self, underlying: Any, alignment: Size) -> None:
        self.underlying = as_system(underlying)
        self.alignment: int = ALIGNMENT.parse("alignment", alignment)
        self._live: dict[int, tuple[Memory, Any]] = {}

    @property
    def thread_safe(self) -> bool:
        """The underlying allocator's `thread_safe`, or False if it has none."""
        return getattr(self.underlying, "thread_safe", False)

    @property
    def device(self) -> int | None:
        return getattr(self.underlying, "device", None)

    def allocate(self, size: Size) -> tuple[Any, int]:
        """Allocate `size + alignment` bytes, and return them from the first aligned byte on."""
        padded, index = self.underlying.allocate(parse_size(size) + self.alignment)
        data = as_bytes(padded)
        skip = skip_to_aligned(address_of(data), self.alignment)
        memory = view((data.nbytes - skip,), BYTE, data, skip)
        self._live[id(memory)] = memory, padded
        return memory, index

    def free(self, memory: Any, index: int) -> None:
        """Free the underlying memory. Raises `StateError` for what `allocate` did not give."""
        if memory is None:
            return
        entry = self._live.pop(id(memory), None)
        if entry is None:
            raise StateError(NOT_LIVE)
        _, padded = entry
        try:
            self.underlying.free(padded, index)
        except Exception:
            self._live[id(memory)] = entry
            raise

    def __repr__(self) -> str:
        return f"AlignedAllocator({self.underlying!r}, {self.alignment})"

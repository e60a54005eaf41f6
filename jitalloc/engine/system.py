"""Lets Python stand in for the simulated system: real memory, or a recording's addresses."""

import ctypes

from jitalloc.engine.heap import Heap
from jitalloc.engine.segments import GET, GIVE_BACK, MAP, RESERVE

_CALLBACK = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


class System:
    """Called in the middle of an event, once the capacity has allowed it.

    `segment` is a row of the segment table. A method must not use the heap's allocator, nor keep
    the heap alive. One that raises counts as a refusal, and `raise_pending` raises it again.
    """

    _pending: BaseException | None = None

    def get(self, segment: int, size: int) -> tuple[int, int] | None:
        """The address and index of new memory, or None to refuse."""
        raise NotImplementedError

    def give_back(self, segment: int) -> None:
        """Take back what `get` or `reserve` gave."""

    def reserve(self, segment: int, size: int) -> tuple[int, int] | None:
        """The address and index of a range with no memory behind it."""
        raise NotImplementedError

    def map(self, segment: int, size: int) -> bool:
        """Whether a reserved range may have this much more memory."""
        raise NotImplementedError

    def unmap(self, segment: int, size: int) -> None:
        """Take back memory that `map` gave."""

    def raise_pending(self) -> None:
        error, self._pending = self._pending, None
        if error is not None:
            raise error

    def attach(self, heap: Heap) -> None:
        """Serve this heap from now on."""
        arrays = heap.arrays  # not the heap itself, which would make a cycle of references
        bases, indexes = (Heap.fields[name].word for name in ("segment_base", "segment_index"))

        def answer(call: int, segment: int, size: int) -> bool:
            try:
                if call in (GET, RESERVE):
                    place = (self.get if call == GET else self.reserve)(segment, size)
                    if place is not None:
                        arrays[bases][segment], arrays[indexes][segment] = place
                    return place is not None
                if call == MAP:
                    return self.map(segment, size)
                if call == GIVE_BACK:
                    self.give_back(segment)
                else:
                    self.unmap(segment, size)
                return True
            except BaseException as error:  # it cannot pass through compiled code
                self._pending = self._pending or error
                return False

        heap.system_callback = callback = _CALLBACK(answer)
        heap.system = ctypes.cast(callback, ctypes.c_void_p).value or 0

"""Lets Python stand in for the simulated system: real memory, or a recording's addresses."""

import ctypes
import weakref

from jitalloc.compiled.jit import C_FUNCTION
from jitalloc.engine.heap import Heap
from jitalloc.engine.segments import GET, GIVE_BACK, MAP, RESERVE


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
        served = weakref.proxy(heap)  # a cycle would keep its tables until the next collection

        def answer(call: int, segment: int, size: int) -> None:
            try:
                served.agreed = self._answer(served, call, segment, size)
            except BaseException as error:  # it cannot pass through compiled code
                self._pending = self._pending or error

        heap.system_callback = callback = C_FUNCTION(answer)
        heap.system = ctypes.c_void_p.from_address(ctypes.addressof(callback)).value or 0

    def _answer(self, heap: Heap, call: int, segment: int, size: int) -> bool:
        if call in (GET, RESERVE):
            place = (self.get if call == GET else self.reserve)(segment, size)
            if place is not None:
                heap.segment_base[segment], heap.segment_index[segment] = place
            return place is not None
        if call == MAP:
            return self.map(segment, size)
        if call == GIVE_BACK:
            self.give_back(segment)
        else:
            self.unmap(segment, size)
        return True

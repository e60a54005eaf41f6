"""A memory pool whose planned bytes live in a swap file."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from jitalloc.errors import ArgumentError
from jitalloc.pools.arguments import MAX_USES, Folder, read_budget, read_writes, whole
from jitalloc.pools.memory_pool import MemoryPool
from jitalloc.pools.swap_device import SwapDevice
from jitalloc.pools.swapper import Swapper
from jitalloc.swap.element import Element
from jitalloc.swap.schedule import check_budget
from jitalloc.swap.simulation import SwapStats, simulate
from jitalloc.units import Size


class CachePool(MemoryPool):
    """A memory pool that keeps only some requests in memory. `get` swaps in what it is asked for.

    With a `memory_budget`, what is needed furthest in the future makes room, and a background
    thread loads the next step unless `prefetch` is off. Without one, a step evicts all that it
    does not use. A move that fails raises `FileError` and leaves its data where it was.
    """

    def __init__(
        self,
        name: str = "cache_pool",
        swap_path: Folder = "",
        *,
        memory_budget: Size | None = None,
        prefetch: bool = True,
        alignment: Size = 1,
    ) -> None:
        super().__init__(alignment=alignment)
        self.device = SwapDevice(name, swap_path)
        self._swapper = Swapper(read_budget(memory_budget), bool(prefetch), self._alignment)
        self._attached = False

    @property
    def allocated(self) -> bool:
        return self._attached

    @property
    def stats(self) -> SwapStats:
        """The traffic so far. Waits for the background thread."""
        return self._swapper.stats()

    def deallocate(self) -> None:
        """Free the memory and remove the file, if there are any, and keep the plan."""
        if self._attached:
            self._swapper.detach(self._serial)
            self._attached = False
            self.device.finish()

    def is_resident(self, token: int) -> bool:
        """Whether a request is swapped in."""
        element = self._element(token)
        with self._swapper.settled() as schedule:
            return element in schedule.resident

    def validate(self, token: int) -> None:
        """Swap a request in, unless it is."""
        element = self._element(token)
        self._require_allocated()
        with self._swapper.moving() as schedule:
            schedule.validate(element)

    def invalidate(self, token: int) -> None:
        """Swap a request out, unless it is, and free its memory."""
        self._invalidate([self._element(token)])

    def flush(self) -> None:
        """Swap all requests out."""
        self._invalidate(self._elements)

    def flush_except(self, step: int) -> None:
        """Swap out all that the step does not use. What had its last use before it is dropped."""
        step = whole(step, "step")
        self._require_allocated()
        with self._swapper.moving(in_step=False) as schedule:
            schedule.flush_except(step, self._serial)

    def load(self, step: int) -> None:
        """Swap in all that the step uses."""
        step = whole(step, "step")
        self._require_allocated()
        with self._swapper.moving() as schedule:
            schedule.load(step)

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator["CachePool"]:
        """Keep the step's requests in memory for the block of a `with`. Steps do not nest."""
        step = whole(step, "step")
        self._require_allocated()
        with self._swapper.step(step):
            yield self

    def simulate(
        self,
        memory_budget: Size | None,
        *,
        cycles: int = 1,
        steps: Iterable[int] | None = None,
        writes: Mapping[int, Iterable[int]] | None = None,
        flushed: bool = False,
    ) -> SwapStats:
        """What `stats` would be after running the steps under that budget. Needs no file.

        `steps` is one cycle, by default all steps in order. `writes` gives, by token, the steps
        that change a request; one left out changes at every use. With `flushed`, long-lived data
        starts in the file.
        """
        self._planned()
        changes = {self._element(token): at for token, at in read_writes(writes).items()}
        return simulate(
            self._listed(), memory_budget, steps, cycles, changes, flushed, self._swapper.prefetch
        )

    def _listed(self) -> list[Element]:
        """The elements, if the schedule can list their steps."""
        for element in self._elements:
            if len(element.steps) > MAX_USES:
                raise ArgumentError(
                    f"request {element.id} is used in more than the limit of {MAX_USES:,} steps: "
                    "give it an exec_order"
                )
        return self._elements

    def _acquire(self, size: int) -> None:
        check_budget(self._listed(), self._swapper.budget)
        if size:
            self.device.start(size)
        try:
            self._swapper.attach(self._serial, self.device, self._elements)
        except BaseException:
            self.device.finish()
            raise
        self._attached = True

    def _bytes(self, element: Element) -> np.ndarray:
        return self._swapper.get(element)

    def _retime(self, other: MemoryPool) -> None:
        with self._swapper.idle():
            super()._retime(other)
        self._swapper.attach(self._serial, self.device, self._elements)

    def _invalidate(self, elements: list[Element]) -> None:
        self._require_allocated()
        with self._swapper.moving() as schedule:
            for element in elements:
                schedule.invalidate(element)

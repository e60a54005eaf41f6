"""Host memory, mapped straight from the operating system."""

import contextlib
import ctypes
import mmap
import os
import sys
import warnings

import numpy as np

from jitalloc.memory.device import BYTE
from jitalloc.memory.system import CountingAllocator
from jitalloc.policies.settings import flag
from jitalloc.units import MiB, Size, format_size

_HUGE_PAGES_FROM = 4 * MiB  # as NumPy's own arrays
_MADV_HUGEPAGE = 14  # Linux's number: a Python that was built on an old system lacks the name


class CPUAllocator(CountingAllocator):
    """Page-aligned arrays of bytes. Freed pages are unmapped once no array shows them.

    With `use_pinned_memory` the index is 1 and pages are locked in RAM. A lock that the operating
    system refuses gives a `RuntimeWarning` and counts in `refused_locks`; the memory is usable.
    """

    def __init__(self, use_pinned_memory: bool = False, limit: Size | None = None) -> None:
        self.use_pinned_memory = flag(False).parse("use_pinned_memory", use_pinned_memory)
        self.refused_locks = 0
        super().__init__(int(self.use_pinned_memory), limit)
        if sys.platform != "win32" and not self.use_pinned_memory:  # untouched pages cost nothing
            with contextlib.suppress(ValueError):  # this Python lacks the name
                self._largest_segment = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE

    def _get(self, size: int) -> np.ndarray:
        try:
            pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # private, even across a fork
        except (OSError, OverflowError) as error:
            raise self._refusal(size, f"the operating system refuses more ({error})") from None
        if size >= _HUGE_PAGES_FROM and sys.platform == "linux":
            with contextlib.suppress(OSError):  # a kernel without huge pages
                pages.madvise(_MADV_HUGEPAGE)
        memory = np.frombuffer(pages, BYTE)
        if self.use_pinned_memory and (reason := _set_lock(memory, True)):
            self.refused_locks += 1
            message = f"cannot lock {format_size(size)} in RAM ({reason}): see ulimit -l"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return memory

    def _put(self, memory: np.ndarray) -> None:
        if self.use_pinned_memory:
            _set_lock(memory, False)


def _set_lock(memory: np.ndarray, locked: bool) -> str:
    """Why the pages could not be locked or unlocked; empty if they were."""
    span = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.nbytes)
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        done = (kernel.VirtualLock if locked else kernel.VirtualUnlock)(*span)
        return "" if done else ctypes.FormatError(ctypes.get_last_error())
    libc = ctypes.CDLL(None, use_errno=True)
    failed = (libc.mlock if locked else libc.munlock)(*span)
    return os.strerror(ctypes.get_errno()) if failed else ""

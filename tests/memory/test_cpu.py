import mmap
import os
import re
from pathlib import Path

import pytest

from jitalloc.memory import Arena, CPUAllocator
from tests.memory.helpers import run_script
from tests.pools.support import linux


def locked_kib():
    return int(re.search(r"VmLck:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_memory_is_page_aligned_and_still_readable_after_free():
    system = CPUAllocator()
    memory, index = system.allocate(5000)
    memory[:] = 9
    system.free(memory, index)
    assert memory.ctypes.data % 4096 == 0
    assert memory.sum() == 9 * 5000


@linux
@pytest.mark.parametrize(("pinned", "kib"), [(False, 0), (True, 64)])
def test_pages_are_locked_only_if_asked_and_until_freed(pinned, kib):
    system, before = CPUAllocator(use_pinned_memory=pinned), locked_kib()
    memory, index = system.allocate("64KiB")
    assert (locked_kib() - before, system.refused_locks) == (kib, 0)
    system.free(memory, index)
    assert locked_kib() == before


@linux
def test_a_refused_lock_is_reported_and_the_memory_is_usable():
    said = run_script("""
        import resource, warnings
        system = CPUAllocator(use_pinned_memory=True)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0))
        if os.getuid() == 0:
            os.setuid(65534)  # root may ignore the limit
        with warnings.catch_warnings(record=True) as caught:
            memory, index = system.allocate("1MiB")
        memory[:] = 1
        print(index, system.refused_locks, caught[0].category.__name__, caught[0].message)
    """)
    assert said.startswith("1 1 RuntimeWarning cannot lock 1 MiB in RAM")


def test_an_arena_needs_no_constant_that_a_python_build_may_lack(monkeypatch):
    def unknown(name):
        raise ValueError("unrecognized configuration name")

    for name in dir(mmap):
        if name.startswith(("MADV_", "MAP_")):
            monkeypatch.delattr(mmap, name)
    monkeypatch.setattr(os, "sysconf", unknown, raising=False)
    array = Arena().empty(10)
    array[:] = 1
    assert array.sum() == 10

import errno
import os
import stat

import numpy as np
import pytest

from jitalloc.errors import ArgumentError, FileError, OutOfMemory
from jitalloc.memory import Arena, MemmapAllocator, Tensor
from jitalloc.units import MiB
from tests.memory.helpers import run_script
from tests.pools.support import linux, open_files


@linux
def test_a_tensors_data_lies_in_a_private_reserved_file_that_the_folder_never_shows(tmp_path):
    tensor = Tensor((1000,))
    tensor.mutable_data(Arena("8MiB", system=MemmapAllocator(tmp_path)), "uint8")[:] = 7
    (link,) = open_files(tmp_path).values()
    assert link.read_bytes()[64:1065] == b"\7" * 1000 + b"\0"
    assert stat.S_IMODE(link.stat().st_mode) == 0o600
    assert link.stat().st_blocks * 512 >= 8 * MiB
    assert not list(tmp_path.iterdir())
    tensor.clear()
    assert not open_files(tmp_path)


@linux
def test_freed_memory_keeps_its_file_until_its_last_view_dies(tmp_path):
    system = MemmapAllocator(tmp_path)
    memory, index = system.allocate(5000)
    assert isinstance(memory, np.memmap)
    part = np.asarray(memory[10:])
    system.free(memory, index)
    del memory
    part[:] = 1
    assert (system.used, part.sum(), len(open_files(tmp_path))) == (0, 4990, 1)
    del part
    assert not open_files(tmp_path)


def test_more_than_the_disk_holds_is_out_of_memory_and_the_arena_goes_on(tmp_path):
    arena = Arena(policy="paddle-buddy max_chunk_size=1MiB", system=MemmapAllocator(tmp_path))
    with pytest.raises(OutOfMemory, match="is free on its disk"):
        arena.empty(1 << 49, "uint8")
    assert arena.empty(10).size == 10


def test_a_folder_that_cannot_be_used_is_named(tmp_path):
    with pytest.raises(FileError, match="missing: No such file") as caught:
        MemmapAllocator(tmp_path / "missing")
    assert caught.value.errno == errno.ENOENT
    with pytest.raises(ArgumentError, match="folder must be the path"):
        MemmapAllocator(3)
    (tmp_path / "gone").mkdir()
    system = MemmapAllocator(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    with pytest.raises(FileError, match="gone: No such file"):
        system.allocate(1)


@linux
def test_an_array_can_exceed_the_processs_limit_on_private_memory(tmp_path):
    said = run_script(f"""
        import re, resource
        arena = Arena("256MiB", system=MemmapAllocator({str(tmp_path)!r}))
        used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + 2**26, -1))
        array = arena.empty(200 << 20, "uint8")
        array[:: 50 << 20] = 3
        try:
            CPUAllocator().allocate(200 << 20)
        except MemoryError:
            print(array[:: 50 << 20].sum())
    """)
    assert said == "12"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_what_a_forked_child_writes_stays_in_the_child(tmp_path):
    said = run_script(f"""
        arena = Arena("1MiB", system=MemmapAllocator({str(tmp_path)!r}))
        kept = arena.empty(1000)
        kept[:] = 1
        if (child := os.fork()) == 0:
            inherited = kept.sum()
            kept[:] = arena.empty(1000)[:] = 2
            os._exit(int((inherited, kept.sum()) != (1000, 2000)))
        print(os.waitpid(child, 0)[1], kept.sum(), arena.empty(1000).sum())
    """)
    assert said == "0 1000.0 0.0"

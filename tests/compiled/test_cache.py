import os

import pytest

from tests.processes import python

ADD_UP = "import jitalloc as ja; print(ja.Trace(['alloc'], [1], [7]).links.slot[0])"


def run(folder, before=""):
    done = python("-c", before + ADD_UP, NUMBA_CACHE_DIR=folder)
    assert done.stdout == "1\n"
    return "compiling" in done.stderr


def test_a_damaged_entry_is_compiled_afresh_and_replaced(tmp_path):
    assert run(tmp_path)
    [entry] = tmp_path.rglob("*.nbc")
    sound = entry.read_bytes()
    for damaged in (b"", sound[: len(sound) // 2], sound[:4096] + bytes(4096) + sound[8192:]):
        entry.write_bytes(damaged)
        assert run(tmp_path)
    assert not run(tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="it needs a limit on the size of files")
def test_a_cache_that_cannot_be_written_costs_only_a_compilation(tmp_path):
    assert run(tmp_path, "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (100, 100)); ")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


FORK = """
import os, signal, threading, time
import jitalloc as ja

def first_call():
    return len(ja.Trace(["alloc"], [1], [7]))

thread = threading.Thread(target=first_call)
thread.start()
children = []
while thread.is_alive() and len(children) < 3:
    time.sleep(0.2)
    if not (child := os.fork()):
        signal.alarm(120)
        os._exit(first_call() - 1)
    children.append(child)
assert children and not any(os.waitpid(child, 0)[1] for child in children)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_child_forked_during_another_threads_first_call_does_not_hang(tmp_path):
    assert "Exception" not in python("-c", FORK, NUMBA_CACHE_DIR=tmp_path).stderr

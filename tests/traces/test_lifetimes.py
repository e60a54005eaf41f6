import jitalloc as ja
from jitalloc.traces.lifetimes import freed_at
from jitalloc.traces.origin import UNKNOWN


def test_an_id_that_is_used_again_pairs_with_its_next_free():
    ops = ["alloc", "alloc", "free", "release", "alloc", "free", "alloc"]
    trace = ja.Trace(ops, [7, 8, 7, 0, 7, 7, 7], [1] * 7)
    assert freed_at(trace).tolist() == [2, UNKNOWN, UNKNOWN, UNKNOWN, 5, UNKNOWN, UNKNOWN]


def test_an_empty_trace_has_no_frees():
    assert len(freed_at(ja.Trace([], [], []))) == 0

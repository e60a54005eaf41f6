"""Best fit with a fault, chosen by a setting, at the first request of 777 bytes or its free."""

from numba import njit

import jitalloc as ja
from jitalloc import kit

FAULTS = (
    *("none", "pool", "row", "array", "small", "result", "twice", "unmarked", "unindexed"),
    *("resized", "indexed twice", "leak", "double free", "raises"),
)
(_, POOL, ROW, ARRAY, SMALL, RESULT, TWICE, UNMARKED, UNINDEXED) = range(9)
(RESIZED, INDEXED_TWICE, LEAK, DOUBLE_FREE, RAISES) = range(9, len(FAULTS))


@njit
def allocate(heap, settings, size, lane):
    fault = settings.fault if size == 777 else 0
    settings.calls[5 if fault == ARRAY else 0] += 1
    settings.quarters[0] += 0.25
    if fault == RAISES:
        raise ValueError("not today")
    if fault in (RESULT, TWICE):
        return 10**9 if fault == RESULT else settings.first
    block = kit.best_fit(heap, 9 if fault == POOL else 0, size + 1)
    if block == kit.NONE:
        block = kit.get_segment(heap, 0, 100_000)
    block = kit.take(heap, 0, block + 10**8 * (fault == ROW), size - (fault == SMALL))
    settings.first = settings.first or block
    if fault == UNMARKED:
        heap.state[block] = kit.FREE
    elif fault == UNINDEXED:
        kit.unindex(heap, heap.right[block])
    elif fault == RESIZED:
        heap.size[heap.right[block]] -= 1
    elif fault == INDEXED_TWICE:
        kit.index(heap, 0, heap.right[block])
    return block


@njit
def free(heap, settings, block):
    fault = settings.fault if heap.size[block] == 777 else 0
    if fault == DOUBLE_FREE:
        kit.mark_free(heap, block)
    if fault != LEAK:
        kit.put_back(heap, block)


def register():
    state = {"calls": [0, 0], "quarters": [0.0], "first": 0}
    ja.register_policy("faulty", allocate, free, settings={"fault": 0}, state=state)


def with_fault(name):
    return ja.policy("faulty", fault=FAULTS.index(name))

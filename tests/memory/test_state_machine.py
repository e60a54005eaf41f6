"""Whatever is done with arenas, tensors, slices and views, no live byte ever changes."""

import contextlib
import ctypes
import itertools

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jitalloc.errors import OutOfMemory
from jitalloc.memory import Arena, CPUAllocator, Tensor
from tests.memory.helpers import POLICIES

policies = st.sampled_from([*POLICIES, "paddle-buddy max_chunk_size=32KiB", "tlsf pool_size=8KiB"])
shapes = st.tuples(st.integers(1, 40), st.sampled_from([1, 7, 250, 3000]))
picks = st.integers(0, 99)
has_values = precondition(lambda self: self.values)


def pick(items, number):
    return items[number % len(items)]


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.system = CPUAllocator()
        self.marks = itertools.count(0, 1 << 18)
        self.arenas = []
        self.values = []  # (array or tensor, what it should hold: a view of a private copy)
        self.raw = []  # (arena, handle, array over the block, what it should hold)

    def fill(self, array):
        array[...] = next(self.marks) + np.arange(array.size).reshape(array.shape)
        return array.copy()

    def new_arena(self, policy):
        return Arena("2MiB", policy, self.system)

    @initialize(first=policies, second=policies)
    def start(self, first, second):
        self.arenas = [self.new_arena(first), self.new_arena(second)]

    @rule(arena=picks, shape=shapes)
    def make_array(self, arena, shape):
        with contextlib.suppress(OutOfMemory):
            array = pick(self.arenas, arena).empty(shape, "int32")
            assert array.ctypes.data % 64 == 0
            self.values.append((array, self.fill(array)))

    @rule(arena=picks, shape=shapes)
    def make_tensor(self, arena, shape):
        tensor = Tensor(shape)
        with contextlib.suppress(OutOfMemory):
            data = tensor.mutable_data(pick(self.arenas, arena), "int32")
            self.values.append((tensor, self.fill(data)))

    @rule(arena=picks, count=st.integers(1, 20_000))
    def make_raw_block(self, arena, count):
        arena = pick(self.arenas, arena)
        with contextlib.suppress(OutOfMemory):
            handle = arena.allocate(4 * count)
            array = np.frombuffer(
                (ctypes.c_int32 * count).from_address(arena.address(handle)), "i4"
            )
            self.raw.append((arena, handle, array, self.fill(array)))

    @precondition(lambda self: self.raw)
    @rule(which=picks)
    def free_raw_block(self, which):
        arena, handle, *_ = self.raw.pop(which % len(self.raw))
        arena.free(handle)

    @has_values
    @rule(which=picks, begin=picks, as_array=st.booleans(), keep=st.booleans())
    def take_rows(self, which, begin, as_array, keep):
        value, expected = pick(self.values, which)
        if not keep:
            del self.values[which % len(self.values)]
        begin %= len(expected)
        if as_array:
            rows = np.asarray(value)[begin:]
        else:
            tensor = value if isinstance(value, Tensor) else Tensor.from_buffer(value)
            rows = Tensor().share_data_with(tensor.slice(begin, len(expected)))
        self.values.append((rows, expected[begin:]))

    @has_values
    @rule(which=picks)
    def write(self, which):
        value, expected = pick(self.values, which)
        expected[...] = self.fill(np.asarray(value))

    @has_values
    @rule(which=picks, arena=picks)
    def grow_tensor(self, which, arena):
        tensor, _ = self.values.pop(which % len(self.values))
        if isinstance(tensor, Tensor):
            tensor.resize(tensor.memory_size // 4 + 1)
            with contextlib.suppress(OutOfMemory):
                data = tensor.mutable_data(pick(self.arenas, arena))
                self.values.append((tensor, self.fill(data)))

    @has_values
    @rule(which=picks)
    def drop(self, which):
        del self.values[which % len(self.values)]

    @rule(arena=picks)
    def release(self, arena):
        pick(self.arenas, arena).release()

    @rule(arena=picks, close=st.booleans(), policy=policies)
    def replace_arena(self, arena, close, policy):
        old = self.arenas.pop(arena % 2)
        self.raw = [block for block in self.raw if block[0] is not old]
        if close:
            old.close()
        self.arenas.append(self.new_arena(policy))

    @invariant()
    def every_pattern_is_intact(self):
        for *_, value, expected in self.values + self.raw:
            assert np.array_equal(value, expected)
        for arena in self.arenas:
            arena.check()

    def teardown(self):
        self.values.clear()
        for arena, handle, *_ in self.raw:
            arena.free(handle)
        for arena in self.arenas:
            assert arena.stats().allocated == 0
            arena.close()
        assert self.system.used == 0


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=40, stateful_step_count=50)

"""Each policy beside a few lines of plain Python, under Hypothesis."""

from dataclasses import dataclass
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    consumes,
    invariant,
    multiple,
    rule,
    run_state_machine_as_test,
)

import jitalloc as ja

CAPACITY = 6 * 4096


@dataclass(order=True)
class Block:
    segment: int
    offset: int
    size: int
    free: bool = True
    age: int = 0


class Plain:
    """Blocks in one sorted list."""

    def __init__(self):
        self.blocks, self.segments, self.clock = [], count(), count()

    def grow(self, size):
        if sum(block.size for block in self.blocks) + size > CAPACITY:
            return None
        self.blocks.append(Block(next(self.segments), 0, size))
        return self.blocks[-1]

    def cut(self, block, size):
        rest = Block(block.segment, block.offset + size, block.size - size, age=next(self.clock))
        self.blocks.insert(self.blocks.index(block) + 1, rest)
        block.size = size

    def best_fit(self, size):
        fitting = [block for block in self.blocks if block.free and block.size >= size]
        return min(fitting, key=lambda block: block.size, default=None)

    def may_merge(self, left, right):
        return True

    def free(self, block):
        block.free = True
        for left, right in zip(self.blocks, self.blocks[1:], strict=False):
            if left.free and right.free and right.offset and self.may_merge(left, right):
                left.size += right.size
                self.blocks.remove(right)
                return Plain.free(self, left)
        block.age = next(self.clock)

    def release(self):
        split = {block.segment for block in self.blocks if block.offset or not block.free}
        self.blocks = [block for block in self.blocks if block.segment in split]


class PaddleBuddy(Plain):
    policy = ja.policy("paddle-buddy", min_chunk_size=32, max_chunk_size=4096)

    def allocate(self, request):
        size = -(-(request + 64) // 32) * 32
        block = self.grow(size) if size > 4096 else self.best_fit(size) or self.grow(4096)
        if block and block.size - size > 64:
            self.cut(block, size)
        return block

    def free(self, block):
        self.blocks.remove(block) if block.size > 4096 else super().free(block)


class BinaryBuddy(Plain):
    policy = ja.policy("binary-buddy", min_block_size=64, segment_size=4096)

    def allocate(self, request):
        size = next(2**power for power in count(6) if 2**power >= request)
        block = self.best_fit(size) or self.grow(max(size, 4096))
        while block and block.size > size:
            self.cut(block, block.size // 2)
        return block

    def may_merge(self, left, right):
        return left.size == right.size and left.offset % (2 * left.size) == 0


class Tlsf(Plain):
    policy = ja.policy("tlsf", second_level_bits=2, pool_size=4096)
    lists = sorted({(4 + second) << first for first in range(20) for second in range(4)})

    def list_of(self, block):
        return max(start for start in self.lists if start <= block.size)

    def allocate(self, request):
        size = max(-(-(request + 8) // 8) * 8, 32)
        search = min(start for start in self.lists if start >= size)
        fitting = [block for block in self.blocks if block.free and self.list_of(block) >= search]
        block = min(fitting, key=lambda block: (self.list_of(block), -block.age), default=None)
        block = block or self.grow(max(search, 4096))
        if block and block.size - size >= 32:
            self.cut(block, size)
        return block


class Machine(RuleBasedStateMachine):
    live = Bundle("live")

    def __init__(self, plain):
        super().__init__()
        self.plain, self.allocator = plain, ja.Allocator(plain.policy, CAPACITY)

    @rule(target=live, size=st.integers(1, 6000) | st.sampled_from([1, 190, 200, 440, 960]))
    def allocate(self, size):
        block = self.plain.allocate(size)
        if block is None:
            with pytest.raises(ja.OutOfMemory):
                self.allocator.allocate(size)
            return multiple()
        block.free = False
        return self.allocator.allocate(size), block

    @rule(pair=consumes(live))
    def free(self, pair):
        self.allocator.free(pair[0])
        self.plain.free(pair[1])
        with pytest.raises(ja.StateError):
            self.allocator.free(pair[0])

    @rule()
    def release(self):
        self.allocator.release()
        self.plain.release()

    @invariant()
    def both_have_the_same_blocks(self):
        self.allocator.check()
        table = self.allocator.blocks()
        columns = table["segment"], table["offset"], table["size"], table["state"] == "free"
        expected = [(b.segment, b.offset, b.size, b.free) for b in self.plain.blocks]
        assert list(zip(*columns, strict=True)) == expected


@pytest.mark.parametrize("plain", [PaddleBuddy, BinaryBuddy, Tlsf])
def test_a_policy_agrees_with_its_plain_model(plain):
    quick = settings(max_examples=40, stateful_step_count=80)
    run_state_machine_as_test(lambda: Machine(plain()), settings=quick)


@pytest.mark.parametrize("plain", [PaddleBuddy, BinaryBuddy, Tlsf])
def test_they_also_agree_through_long_churn(plain):
    machine, live = Machine(plain()), {}
    trace = ja.workloads.steady(3000, live=40, sizes=(8, 1200)).load()
    for op, id, size in zip(trace.op, trace.id, trace.size.tolist(), strict=True):
        if op == 0:
            live[id] = machine.allocate(size)
        elif isinstance(live[id], tuple):
            machine.free(live[id])
        machine.both_have_the_same_blocks()

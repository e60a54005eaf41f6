"""The events of a dry run, with the stack, step and category of each."""

import inspect
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import CodeType, FrameType
from typing import ClassVar, NamedTuple

import numpy as np

from jitalloc.engine.ops import OP_ALLOC, OP_FREE, OP_RELEASE
from jitalloc.errors import StateError
from jitalloc.recording.dry.modules import Modules, Name
from jitalloc.recording.dry.patches import identity
from jitalloc.recording.dry.queues import DEFAULT_STREAM, Queues
from jitalloc.support.arguments import whole_number
from jitalloc.support.text import count_of
from jitalloc.traces.categories import ACTIVATION, KV_CACHE
from jitalloc.traces.columns import CATEGORIES
from jitalloc.traces.origin import UNKNOWN, USE, Frame, Origin, Stack, TensorRow
from jitalloc.traces.phases import Mark, stack_marks
from jitalloc.traces.stacks import blame
from jitalloc.traces.trace import Trace, assemble
from jitalloc.units import MiB

NO_BLOCK = 0
"""The id of an empty storage, which allocates nothing."""

PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
"""How the names of jitalloc's own files start."""
_INTERCEPTING = re.compile(r"torch[/\\](overrides|_ops|_tensor|utils[/\\]_device)\.py$")
"""Files of PyTorch that are in a stack only because a dry run intercepts calls."""
COMPILED_CALL = "compile_wrapper"
"""The function that is in the stack while compiled code runs."""
ONE_THREAD = "a dry run follows only the thread that started it, so use the GPU from that thread"
_MOST_GPUS = 1 << 17
_MOST_REPEATS = 10_000
_OPERATORS_A_CALL = 1024


Form = tuple[tuple[int, ...] | None, object]
"""A tensor's shape and dtype."""
GPUS_A_NODE = 8


class World(NamedTuple):
    """The job's GPUs, and the one that a dry run is of."""

    gpus: int | None = None
    """None for a job that is not distributed."""
    rank: int = 0

    @property
    def node(self) -> int:
        return self.rank // GPUS_A_NODE

    @property
    def local_rank(self) -> int:
        return self.rank % GPUS_A_NODE

    @property
    def local_gpus(self) -> int:
        return min(self.gpus or 1, GPUS_A_NODE)


def world_of(gpus: int | None, rank: int) -> World:
    gpus = None if gpus is None else whole_number(gpus, "gpus", 1, _MOST_GPUS)
    return World(
        gpus, whole_number(rank, f"a rank of {count_of(gpus or 1, 'GPU')}", most=(gpus or 1) - 1)
    )


class StopScript(BaseException):
    """Ends the script. It is not an `Exception`, so that the script's own handlers let it pass."""


class Guess(NamedTuple):
    """A value that the program read and a dry run cannot know."""

    line: str
    value: str


def callers() -> Iterator[FrameType]:
    """The running frames, innermost first, without jitalloc's own."""
    frame = inspect.currentframe()
    while frame:
        if not frame.f_code.co_filename.startswith(PACKAGE):
            yield frame
        frame = frame.f_back


def call_site() -> tuple[int, ...]:
    """A quick key for the running stack, which holds for as long as its code objects live."""
    site: list[int] = []
    frame = inspect.currentframe()
    while frame:
        site += identity(frame.f_code), frame.f_lasti
        frame = frame.f_back
    return tuple(site)


def running_stack() -> Stack:
    frames = (Frame(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in callers())
    return tuple(frame for frame in frames if not _INTERCEPTING.search(frame.filename))


def refusal(problem: str) -> StateError:
    """`Log.refuse`, for code that has no log at hand."""
    return (Log.current or Log()).refuse(problem)


def note(sentence: str) -> None:
    """`Log.note`, likewise."""
    (Log.current or Log()).note(sentence)


class Log:
    """Blocks are known by ids. A free may arrive at any moment, from the garbage collector."""

    current: ClassVar["Log | None"] = None
    """The log of the dry run that is in progress."""

    def __init__(self, world: World = World()) -> None:  # noqa: B008 (a tuple)
        self.world = world
        self.groups: dict[str, bool] = defaultdict(bool)
        """The process groups that have communicated, and whether each did so all to all."""
        self.modules = Modules()
        self.step = 0
        self.phase = "forward"
        """Or `"backward"` or `"optimizer"`. All code outside those two counts as forward."""
        self.live_bytes = self.peak_bytes = 0
        self.guesses: Counter[Guess] = Counter()
        self.notes: dict[str, None] = {}
        self.refusals: dict[str, str] = {}
        """The message of the first refusal at each line."""
        self.shortfalls: dict[str, int] = {}
        """For each kind of operator whose rule is not exact, such as `"convolutions"`: the most
        bytes by which one call may need more than was logged."""
        self.fraction: float | None = None
        """The share of the card to which the program has limited its allocator."""
        self.queues = Queues()
        self.closed = False
        self.operators = 0
        """How many have run on the GPU: the measure of a dry run's work."""
        self.on_work: Callable[[], None] = lambda: None
        """Called once in a while, before an operator."""
        self.on_step: Callable[[], None] = lambda: None
        """Called after each optimizer step."""
        self.round = 0
        """Counts the repetitions of the job's main loop, where something follows those."""
        self._sizes: dict[int, dict[int, int]] = defaultdict(dict)
        """For each stack of forward, the round in which it first asked for each large size."""
        self._assumptions: set[str] = set()
        self._repeats: Counter[tuple[Guess, int]] = Counter()
        self._ids = itertools.count(NO_BLOCK + 1)
        self._events: list[tuple[int, int, int, int, int]] = []
        """The op, id, size, stack and step."""
        self._streams: dict[int, int] = {}
        """The stream of each block, unless that is the default one."""
        self._let_go: dict[int, int] = {}
        """For each block whose free was delayed, the number of events when it was asked for."""
        self._uses: list[tuple[int, int, bool]] = []
        self._categories: dict[int, str] = {}
        self._tensors: dict[int, tuple[Name, Form]] = {}
        self._undecided: dict[str, set[int]] = defaultdict(set)
        """By the phase that made them, the live blocks that have no category yet."""
        self._merged: dict[int, int] = {}
        self._stacks: dict[Stack, int] = {(): 0}
        self._stack_numbers: dict[tuple[object, ...], int] = {}
        self._code: list[CodeType] = []
        """Keeps alive the code objects whose identity is in a key of `_stack_numbers`."""

    @property
    def is_empty(self) -> bool:
        return not self._events

    @property
    def compiled(self) -> bool:
        """Whether code that was given to `torch.compile` has allocated anything."""
        return any(frame.name == COMPILED_CALL for stack in self._stacks for frame in stack)

    @property
    def stack_count(self) -> int:
        return len(self._stacks)

    @property
    def most_sizes(self) -> int:
        """The most rounds in which one stack asked for a new size: 1 if shapes never change."""
        return max((len(set(rounds.values())) for rounds in self._sizes.values()), default=1)

    def count_operator(self) -> None:
        self.operators += 1
        if not self.operators % _OPERATORS_A_CALL:
            self.on_work()

    def allocate(self, size: int, purpose: str = "", form: Form = (None, "")) -> int:
        """Log an allocation and return its id. A `purpose` becomes its innermost frame."""
        if not size or self.closed:
            return NO_BLOCK
        block, stack = next(self._ids), self._stack_number(purpose)
        if self.queues.pending:
            self._complete_frees()
        if stream := self.queues.current:
            self._streams[block] = stream
        self._events.append((OP_ALLOC, block, size, stack, self.step))
        self._tensors[block] = self.modules.current, form
        if size >= MiB and self.phase == "forward":
            self._sizes[stack].setdefault(size, self.round)
        self._undecided[self.phase].add(block)
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return block

    def free(self, block: int, size: int) -> None:
        if block != NO_BLOCK and not self.closed:
            if self.queues.delays(block, len(self._events)):
                self._let_go[block] = len(self._events)
            else:
                self._events.append((OP_FREE, block, 0, 0, self.step))
            self._forget(block, size)
            self._categories.setdefault(block, "temporary")

    def record_stream(self, block: int, stream: int) -> None:
        if block != NO_BLOCK and stream != self._streams.get(block, DEFAULT_STREAM):
            self.queues.mark(block, stream)

    def _complete_frees(self) -> None:
        for block in self.queues.completed(len(self._events)):
            self._events.append((OP_FREE, block, 0, 0, self.step))

    def release(self) -> None:
        self.queues.synchronize()
        self._complete_frees()
        self._events.append((OP_RELEASE, NO_BLOCK, 0, 0, self.step))

    def use(self, block: int, written: bool) -> None:
        if block != NO_BLOCK:
            self.queues.launch()
            self._uses.append((len(self._events), block, written))

    def merge(self, block: int, size: int, into: int) -> None:
        """Take back the allocation of `block`: its data was written over the block `into`."""
        self._merged[block] = into
        self._forget(block, size)

    def _forget(self, block: int, size: int) -> None:
        self.live_bytes -= size
        for blocks in list(self._undecided.values()):
            blocks.discard(block)

    def label(self, block: int, category: str, is_weak: bool = False) -> None:
        """A weak label replaces only what a block got for outliving its phase."""
        if not is_weak or self._categories.get(block, "activation") == "activation":
            self._categories[block] = category

    def own(self, block: int, module: Name) -> None:
        if block in self._tensors:
            self._tensors[block] = module, self._tensors[block][1]

    def label_survivors(self, phase: str, category: str) -> None:
        """Give the category to each live block that the phase made and that has none."""
        for block in self._undecided.pop(phase, ()):
            self._categories.setdefault(block, category)

    @contextmanager
    def in_phase(self, phase: str) -> Iterator[None]:
        outer, self.phase = self.phase, phase
        try:
            yield
        finally:
            self.phase = outer

    def guess(self, value: object) -> None:
        """Count a guess. Raises `StateError` if a loop seems to wait for another answer."""
        guess = Guess(blame(running_stack()), str(value))
        self.guesses[guess] += 1
        self._repeats[guess, self.step] += 1
        if self._repeats[guess, self.step] > _MOST_REPEATS:
            raise self.refuse(
                f"a value was guessed {_MOST_REPEATS:,} times here in one step. A loop that ends "
                "on data may never end in a dry run: give it a fixed number of rounds."
            )

    def refuse(self, problem: str, stack: Stack = ()) -> StateError:
        """Record something that a dry run cannot do, and return the error for the running line.

        The trace can then never show that the job fits, even if the program catches the error.
        """
        line = blame(stack or running_stack())
        if not self.closed:
            self.refusals.setdefault(line, f"{line}: {problem}")
        return StateError(f"{line}: {problem}")

    def assume(self, assumption: str) -> None:
        """Note what was taken for a shape that depends on data, and the first line to need it."""
        if assumption not in self._assumptions:
            self._assumptions.add(assumption)
            self.note(f"{assumption}, first at {blame(running_stack())}.")

    def may_be_low(self, kind: str, size: int) -> None:
        """Record that the running call may take `size` bytes more than its rule gives it."""
        self.shortfalls[kind] = max(self.shortfalls.get(kind, 0), size)

    def note(self, sentence: str) -> None:
        self.notes[sentence] = None

    def _stack_number(self, purpose: str) -> int:
        key = (purpose, call_site())
        if key not in self._stack_numbers:
            self._code += [frame.f_code for frame in callers()]
            stack = (Frame("", 0, purpose), *running_stack()) if purpose else running_stack()
            self._stack_numbers[key] = self._stacks.setdefault(stack, len(self._stacks))
        return self._stack_numbers[key]

    def events_from(self, first: int) -> tuple[dict[str, np.ndarray], int]:
        """What an allocator needs of the events from that one on, and the number of the next."""
        events = self._events[first:]
        rows = [
            (op, block, size, self._streams.get(block, DEFAULT_STREAM))
            for op, block, size, *_ in events
            if block not in self._merged
        ]
        columns = np.array(rows, np.int64).reshape(-1, 4).T
        return dict(zip(("op", "id", "size", "stream"), columns, strict=True)), first + len(events)

    def trace(self, origin: Origin) -> Trace:
        """The events so far, under this origin with the stacks and uses added."""
        op, block, size, stack, step = np.array(self._events, np.int64).reshape(-1, 5).T
        after, used, written = np.array(self._uses, np.int64).reshape(-1, 3).T
        owner = np.arange(next(self._ids))
        owner[list(self._merged)] = list(self._merged.values())
        kept = owner[block] == block
        position = np.concatenate([[0], np.cumsum(kept)])
        born = np.zeros_like(owner)
        born[block[op == OP_ALLOC]] = position[:-1][op == OP_ALLOC]
        uses = np.empty(len(used), USE)
        uses["event"], uses["allocation"] = position[after], born[owner[used]]
        uses["written"] = written
        category = np.zeros_like(owner)
        category[list(self._categories)] = list(map(CATEGORIES.index, self._categories.values()))
        columns = {"op": op, "id": block, "size": size, "stack": stack}
        rows: dict[tuple[Name, Form], int] = {}
        row = np.zeros_like(owner)
        row[list(self._tensors)] = [
            rows.setdefault(x, len(rows) + 1) for x in self._tensors.values()
        ]
        columns["tensor_row"] = np.where(op == OP_ALLOC, row[block], 0)
        tensors = [
            TensorRow(name.folded, name.path, shape, str(dtype).removeprefix("torch."))
            for name, (shape, dtype) in rows
        ]
        origin = replace(origin, stacks=tuple(self._stacks), uses=uses)
        origin = replace(origin, tensors=(TensorRow(), *tensors))
        is_cache = stack_marks(origin)[stack] & Mark.CACHE != 0
        category[block[is_cache & (category[block] != ACTIVATION)]] = KV_CACHE
        columns["category"] = np.where(op == OP_ALLOC, category[block], 0)
        if self.step:
            columns["step"] = step
        if self._streams:
            stream = np.zeros_like(owner)
            stream[list(self._streams)] = list(self._streams.values())
            columns["stream"] = stream[block]
        if self._let_go:
            let_go = np.full_like(owner, UNKNOWN)
            let_go[list(self._let_go)] = position[list(self._let_go.values())]
            columns["free_requested"] = np.where(op == OP_ALLOC, let_go[block], UNKNOWN)
        return assemble({name: column[kept] for name, column in columns.items()}, origin)

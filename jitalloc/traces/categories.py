"""Tells what each block of a PyTorch job holds, from its phase, its lifetime and its size."""

import numpy as np

from jitalloc.engine.ops import OP_ALLOC
from jitalloc.support.cards import WORKSPACES
from jitalloc.traces.chunk import Chunk
from jitalloc.traces.columns import CATEGORIES
from jitalloc.traces.origin import UNKNOWN, Origin
from jitalloc.traces.phases import Mark, backward_passes, passes_of, stack_marks

UNCLASSIFIED, PARAMETER, GRADIENT, OPTIMIZER, ACTIVATION, TEMPORARY, KV_CACHE, _ = range(
    len(CATEGORIES)
)

_MATCHED_SHARE = 0.9
"""Sizes identify parameters only if this share of the gradients finds a block of its size."""
_MOST_MOMENTS = 3
"""The most tensors of a parameter's size that an optimizer holds for it."""


def infer_categories(chunk: Chunk, origin: Origin, freed: np.ndarray) -> np.ndarray:
    """For each event of a whole trace, a code of `CATEGORIES`; 0 for frees and releases.

    `freed` is each allocation's free, or `UNKNOWN`. A trace that has a `category` column keeps it.
    Takes O(n log n) time, and Python runs only for each distinct stack.
    """
    if "category" in chunk.columns:
        return chunk["category"]
    codes = np.zeros(len(chunk), np.int64)
    marks = stack_marks(origin)
    is_model = origin.framework != "malloc" and (marks & ~(Mark.PYTHON | Mark.SEED)).any()
    if is_model and (chunk.op == OP_ALLOC).any():
        job = _Job(chunk, origin, freed, marks)
        codes[job.born] = job.categories()
    return codes


def first_recorded(chunk: Chunk, origin: Origin) -> int:
    """The first event that was seen to happen. A CPU profile's older blocks have no time."""
    if not origin.recording and origin.format == "torch-profiler" and "time" in chunk.columns:
        return int(np.argmax(chunk["time"] != UNKNOWN))
    return origin.old_blocks


class _Job:
    """A trace's blocks and passes. Each array has a row for each allocation.

    `born` and `died` are the events that allocate and free a block. `died` is the trace's length
    for a block that is never freed. An *old* block was allocated before the recording began.
    """

    def __init__(self, chunk: Chunk, origin: Origin, freed: np.ndarray, marks: np.ndarray) -> None:
        self.length = length = len(chunk)
        self.born = born = np.flatnonzero(chunk.op == OP_ALLOC)
        self.never_freed = freed[born] == UNKNOWN
        self.died = died = np.where(self.never_freed, length, freed[born])
        self.size, self.stack = chunk.size[born], chunk["stack"][born]
        self.mark = marks[self.stack]
        self.old = born < first_recorded(chunk, origin)
        self.on_gpu = origin.device.startswith("cuda")
        failures = origin.recording.failures["event"] if origin.recording else ()
        self.ends_in_failure = born[-1] in failures

        recorded = np.where(self.old, 0, self.mark)
        self.backward, self.in_backward = backward_passes(recorded, born, died, length)
        self.in_optimizer = (recorded & Mark.OPTIMIZER != 0) & ~self.in_backward
        self.optimizer = passes_of(self.in_optimizer, born, length, np.zeros(len(born), bool))
        self.freed_in_backward = ~self.never_freed & (died <= self.backward.last_of(died))

    def has(self, mark: Mark) -> np.ndarray:
        return self.mark & mark != 0

    def categories(self) -> np.ndarray:
        """Later rules override earlier ones."""
        codes = np.where(self.never_freed | self.old, UNCLASSIFIED, TEMPORARY)
        unsure = self.unsure()
        workspace = self.workspaces()
        gradient = self.gradients() & ~unsure & ~workspace
        sizes, counts = _most_alive(self.size[gradient], self.born[gradient], self.died[gradient])
        parameter = self.parameters(gradient, sizes, counts, workspace)

        waits = self.waits_for_backward()
        codes[waits | unsure] = UNCLASSIFIED
        codes[self.activations(waits, sizes)] = ACTIVATION
        is_saved = np.isin(self.stack, self.stack[codes == ACTIVATION])
        codes[self.held_by_failed_forward()] = ACTIVATION
        codes[self.keys_and_values() & ~is_saved] = KV_CACHE
        codes[self.has(Mark.GATHER)] = TEMPORARY
        codes[self.old_state(gradient, sizes, counts, parameter | workspace)] = OPTIMIZER
        codes[self.new_state(gradient) & (~unsure | self.has(Mark.STATE))] = OPTIMIZER
        codes[gradient] = GRADIENT
        codes[parameter] = PARAMETER
        self.follow_earlier_steps(codes)
        codes[workspace] = UNCLASSIFIED
        return codes

    def unsure(self) -> np.ndarray:
        """The blocks of which the trace does not show whether they outlive their pass."""
        backward, born, died = self.backward, self.born, self.died
        end = backward.end_of(born)
        trailing = self.in_backward & (died > backward.last_of(born)) & (died < end)
        unsure = trailing & ~np.isin(end, self.optimizer.start)
        for passes, inside in ((backward, self.in_backward), (self.optimizer, self.in_optimizer)):
            if inside[-1] and passes.last[-1] == born[-1]:
                final = self.never_freed & (born >= passes.start[-1])
                if self.ends_in_failure or (final & self.has(Mark.SEED)).any():
                    unsure |= final
        return unsure

    def workspaces(self) -> np.ndarray:
        """cuBLAS's workspaces: named in the stack, or a phase's only lasting block of that size."""
        found = (self.died > self.born[-1]) & self.has(Mark.WORKSPACE)
        if self.on_gpu and not found.any():
            for phase in (self.in_backward, self.has(Mark.FORWARD)):
                for size in WORKSPACES:
                    alike = phase & self.never_freed & (self.size == size)
                    if alike.sum() == 1:
                        found |= alike
        return found

    def gradients(self) -> np.ndarray:
        """Made in a backward pass and alive after it, and at the update if that comes next."""
        found = self.in_backward & (self.died >= self.backward.end_of(self.born))
        found &= ~self.freed_in_backward & ~self.has(Mark.SEED)
        number = self.backward.begun(self.born)
        update = np.append(self.optimizer.start, self.length)[self.optimizer.begun(self.born)]
        is_next = update < np.append(self.backward.start, self.length)[number]
        found &= ~is_next | (self.died > update)
        # Gradients are freed together, so a block that outlives most of its pass's is not one.
        gone = np.bincount(number, np.where(self.never_freed, -1, 1) * found)
        return found & ~(self.never_freed & (gone[number] > 0))

    def parameters(
        self, gradient: np.ndarray, sizes: np.ndarray, counts: np.ndarray, taken: np.ndarray
    ) -> np.ndarray:
        """Those that the stack names, and a lasting block of each gradient's size."""
        named = self.has(Mark.PARAMETER) | self.kept_from_loading()
        if not gradient.any():
            return named
        first = self.born[gradient][0]
        # A parameter outlasts the update and the next backward pass, where the trace has them.
        until = first
        for passes in (self.backward, self.optimizer):
            until = max([until, *passes.last[passes.start > first][:1]])
        lasting = (self.born < first) & (self.died > until) & ~taken
        lasting &= ~self.in_backward & ~self.has(Mark.OPTIMIZER)
        order = np.lexsort((self.born, -self.died, self.has(Mark.FORWARD), ~named))
        matched = self.first_of_each_size(order[lasting[order]], sizes, counts)
        return named | matched if matched.sum() >= _MATCHED_SHARE * counts.sum() else named

    def kept_from_loading(self) -> np.ndarray:
        """Made while a library set a model up, and alive when a model next runs."""
        runs = self.has(Mark.FORWARD) | self.in_backward
        starts = np.append(self.born[runs & ~self.old], self.born[-1])
        next_run = starts[np.searchsorted(starts, self.born)]
        return self.has(Mark.MODEL) & ~runs & (self.died > next_run)

    def keys_and_values(self) -> np.ndarray:
        """Those that the stack names, and those that each layer keeps from token to token."""
        decodes = self.has(Mark.GENERATE) & self.has(Mark.FORWARD) & ~self.old
        passes = passes_of(decodes, self.born, self.length, np.zeros_like(decodes))
        kept = decodes & (self.died > passes.end_of(self.born))
        # The logits are kept too, but a pass makes only one block of them.
        source = self.stack * (len(passes.start) + 1) + passes.begun(self.born)
        _, which, counts = np.unique(source[kept], return_inverse=True, return_counts=True)
        kept[kept] = counts[which] > 1
        return (self.has(Mark.CACHE) | kept) & ~self.in_backward

    def new_state(self, gradient: np.ndarray) -> np.ndarray:
        """Made by an optimizer, and alive after it."""
        optimizer = self.optimizer
        # The update is over once something else allocates, or a gradient is cleared.
        cleared = np.append(np.sort(self.died[gradient]), self.length)
        end = cleared[np.searchsorted(cleared, optimizer.last_of(self.born))]
        end = np.minimum(end, optimizer.end_of(self.born))
        outlives = self.in_optimizer & (self.died >= end) & ~self.freed_in_backward
        return (
            outlives
            | self.has(Mark.STATE)
            | (self.old & self.never_freed & self.has(Mark.OPTIMIZER))
        )

    def old_state(
        self, gradient: np.ndarray, sizes: np.ndarray, counts: np.ndarray, taken: np.ndarray
    ) -> np.ndarray:
        """Old blocks that last until the update: the same number of them for each gradient."""
        first = self.born[gradient].min(initial=self.length)
        updates = self.optimizer.start[self.optimizer.start > first]
        if not len(updates):
            return np.zeros(len(self.born), bool)
        rows = np.flatnonzero(self.old & ~taken & (self.died > updates[0]))
        spare = np.sort(self.size[rows])
        of_size = np.searchsorted(spare, sizes, "right") - np.searchsorted(spare, sizes)
        moments = int((of_size // counts).min())
        order = rows[np.lexsort((self.died[rows], ~self.has(Mark.OPTIMIZER)[rows]))]
        return self.first_of_each_size(order, sizes, counts * moments * (moments <= _MOST_MOMENTS))

    def waits_for_backward(self) -> np.ndarray:
        """Made outside a backward pass, and alive when one starts."""
        spanned = self.backward.begun(self.died - 1) - self.backward.begun(self.born)
        return ~self.in_backward & (spanned > 0)

    def activations(self, waits: np.ndarray, gradient_sizes: np.ndarray) -> np.ndarray:
        """Of those that wait: made in forward, freed by backward, or replaced by the next step."""
        number = self.backward.begun(self.born) + 1
        replaced = (self.backward.begun(self.died) == number) & (number < len(self.backward.start))
        replaced &= ~self.old & ~np.isin(self.size, gradient_sizes)
        return waits & (self.has(Mark.FORWARD) & ~self.old | self.freed_in_backward | replaced)

    def held_by_failed_forward(self) -> np.ndarray:
        """Made in forward, and alive when a forward pass ran out of memory."""
        forward = self.has(Mark.FORWARD) & ~self.old & ~self.in_backward
        return forward & (self.died > self.born[-1]) & (self.ends_in_failure and forward[-1])

    def follow_earlier_steps(self, codes: np.ndarray) -> None:
        """Give a block near the end the category that all others from its stack have, if any."""
        starts = self.backward.start
        if not len(starts):
            return
        recent = starts[-2] if len(starts) > 1 else starts[0]
        unclassified = (
            (codes == UNCLASSIFIED) & self.never_freed & (self.born > recent) & (self.stack != 0)
        )
        seen = np.zeros((self.stack.max() + 1, len(CATEGORIES)), bool)
        seen[self.stack[~unclassified], codes[~unclassified]] = True
        # Forward has freed its temporaries, so a block that is still live is an activation.
        seen[seen[:, ACTIVATION], TEMPORARY] = False
        agreed = np.where(seen.sum(axis=1) == 1, seen.argmax(axis=1), UNCLASSIFIED)
        codes[unclassified] = agreed[self.stack[unclassified]]

    def first_of_each_size(
        self, rows: np.ndarray, sizes: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """A mask of the first `counts[i]` of `rows` whose size is `sizes[i]`. `sizes` is sorted."""
        rows = rows[np.isin(self.size[rows], sizes)]
        rows = rows[np.argsort(self.size[rows], kind="stable")]
        size = self.size[rows]
        rank = np.arange(len(rows)) - np.searchsorted(size, size)
        chosen = np.zeros(len(self.born), bool)
        chosen[rows[rank < counts[np.searchsorted(sizes, size)]]] = True
        return chosen


def _most_alive(
    size: np.ndarray, born: np.ndarray, died: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The distinct sizes in order, and the most blocks of each that are alive at once."""
    both = np.tile(size, 2)
    order = np.lexsort((np.concatenate([born, died]), both))
    alive = np.cumsum(np.where(order < len(size), 1, -1))
    sizes, firsts = np.unique(both[order], return_index=True)
    return sizes, np.maximum.reduceat(alive, firsts)

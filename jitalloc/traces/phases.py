"""Finds the forward, backward and optimizer passes of a PyTorch job in its stacks."""

import enum
import re
import weakref
from functools import cache, reduce
from itertools import pairwise
from operator import or_
from typing import NamedTuple

import numpy as np

from jitalloc.traces.origin import Frame, Origin, Stack


class Mark(enum.IntFlag):
    """What a stack shows about the code that allocates. It has at most one of the first three."""

    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZER = enum.auto()
    SEED = enum.auto()
    """It may make the gradient of the loss, which lives exactly as long as a backward pass."""
    DERIVATIVE = enum.auto()
    """It is inside `torch.autograd.grad`."""
    PARAMETER = enum.auto()
    """A layer makes its weights, or a module moves them to a device."""
    STATE = enum.auto()
    """One of PyTorch's optimizers sets up its state."""
    WORKSPACE = enum.auto()
    MODEL = enum.auto()
    """A library builds, loads or shards a model. It makes weights, and buffers for that work."""
    GATHER = enum.auto()
    """FSDP gathers a whole copy of some sharded weights."""
    CACHE = enum.auto()
    """A cache of attention's keys and values makes its tensors."""
    GENERATE = enum.auto()
    PYTHON = enum.auto()
    NONE = 0


_RULES = {
    Mark.FORWARD: r"\|(forward|_call_impl|closure)$|^\|nn\.Module: ",
    Mark.BACKWARD: r"\.py\|backward$|autograd::(Engine|engine)|^\|[\w:]+Backward\d*$"
    r"|/checkpoint\.py\|(recompute_fn|unpack_hook)$",
    Mark.OPTIMIZER: r"^\|Optimizer\.step#|torch/optim/(?!lr_scheduler|swa_utils)\w+\.py\|"
    r"|(optim|adam|sgd)[^/]*\.py\|step$",
    Mark.SEED: r"\|(_make_grads|aten::ones_like)$",
    Mark.DERIVATIVE: r"torch/autograd/__init__\.py\|grad$",
    Mark.STATE: r"torch/optim/\w+\.py\|_init_group$",
    Mark.WORKSPACE: r"\|at::cuda::.*(BlasHandle|BlasLtHandle|Workspace)",
    Mark.MODEL: r"\.py\|(from_pretrained|from_config|set_module_tensor_to_device|get_peft_model"
    r"|fully_shard|_init_param_handle_from_\w+|distribute_tensor|flatten_parameters)$"
    r"|/modeling_\w+\.py\|__init__$|/core_model_loading\.py\|",
    Mark.GATHER: r"torch/distributed/.*\.py\|(wait_for)?_?unshard$",
    Mark.GENERATE: r"\.py\|generate$",
    Mark.PYTHON: r"\.(py|ipynb)\||^<(ipython|stdin|string)",
}
"""Patterns for a frame written as `filename|name`."""
_PATTERNS = {mark: re.compile(rule) for mark, rule in _RULES.items()}
_PHASES = Mark.FORWARD | Mark.BACKWARD | Mark.OPTIMIZER
_LAYER = re.compile(r"torch/nn/modules/(\w+)\.py\|__init__$")
_CACHE = re.compile(
    r"(transformers/cache_utils|kv_?cache\w*)\.py\||\|(_?(allocate|init)\w*kv_cache\w*|setup_caches)$"
)
_MOVE = re.compile(r"torch/nn/modules/module\.py\|_apply$")
_TECHNIQUES = {
    "checkpointing": r"/checkpoint(ing|_wrapper)?\.py\|(checkpoint|forward|backward|recompute_fn)$",
    # Autocast shows as a cast inside an operator that makes none by itself.
    "mixed precision": r"\|at::autocast::|/autocast_mode\.py\||/grad_scaler\.py\|scale$"
    r"|::to_dtype::call\n.*\|at::_ops::(linear|conv\dd|matmul|b?mm|addmm|einsum)::call"
    r"|\|aten::to\n\|aten::(linear|conv\dd|matmul)$"
    r"|\|(_use_low_precision_shard|_get_param_all_gather_inputs)$",
    "sharding": r"torch/distributed/.*fsdp/|deepspeed/runtime/zero/",
    "freezing": r"peft/tuners/",
    "quantisation": r"bitsandbytes/(nn|autograd)/|torchao/quantization/",
    "8-bit": r"bitsandbytes/optim/|torchao/optim/|/_?adafactor\.py\|",
    "fusion": r"torch/_inductor/|liger_kernel/",
}
"""Ways to save memory, and patterns for a stack that shows one, written with a frame a line."""
_KNOWN: weakref.WeakKeyDictionary[Origin, np.ndarray] = weakref.WeakKeyDictionary()


def techniques(origin: Origin) -> tuple[str, ...]:
    """The ways to save memory that the stacks show in use. A job may use others unseen."""
    pairs = {pair for stack in origin.stacks for pair in pairwise(stack)}
    lines = "\n\n".join(f"{_text(inner)}\n{_text(outer)}" for inner, outer in pairs)
    return tuple(name for name, rule in _TECHNIQUES.items() if re.search(rule, lines, re.M))


def stack_marks(origin: Origin) -> np.ndarray:
    """The `Mark` of each of the origin's stacks."""
    if origin not in _KNOWN:
        _KNOWN[origin] = _stack_marks(origin)
        _KNOWN[origin].flags.writeable = False
    return _KNOWN[origin]


def _stack_marks(origin: Origin) -> np.ndarray:
    of_text = cache(_text_mark)
    of_frame = cache(lambda frame: of_text(_text(frame)))
    marks = np.zeros(len(origin.stacks), np.int64)
    move_line = np.zeros(len(origin.stacks), np.int64)
    for number, stack in enumerate(origin.stacks):
        found = list(map(of_frame, stack))
        marks[number] = _combine(found)
        python = tuple(
            frame
            for frame, mark in zip(stack, found, strict=True)
            if mark and Mark.PYTHON in mark and frame.name != "__torch_function__"
        )
        if python and _makes_weights(stack, python[0]):
            marks[number] |= Mark.PARAMETER
        if any(_CACHE.search(_text(frame)) for frame in python[:2]):
            marks[number] |= Mark.CACHE
        move_line[number] = _move_line(python)
    if origin.format == "torch-snapshot":  # a profile has only each function's first line
        # `Module._apply` moves parameters on an earlier line than gradients and buffers.
        if move_line.any():
            marks[move_line == move_line[move_line > 0].min()] |= Mark.PARAMETER
        # A GPU's backward pass runs on a thread of its own, which has no Python frames.
        if (marks & Mark.PYTHON).any() and not any(map(_has_engine, origin.stacks)):
            marks[marks & Mark.PYTHON == 0] |= Mark.BACKWARD
    return marks


def _text(frame: Frame) -> str:
    return frame.filename.replace("\\", "/") + "|" + frame.name


def _text_mark(text: str) -> Mark:
    return Mark(sum(mark for mark, pattern in _PATTERNS.items() if pattern.search(text)))


def _combine(frames: list[Mark]) -> Mark:
    """The marks of a stack's frames, innermost first, with one phase."""
    distinct = list(dict.fromkeys(frames))
    mark = reduce(or_, distinct, Mark.NONE)
    if Mark.DERIVATIVE in mark and Mark.FORWARD in mark:  # a model that differentiates by itself
        return mark & ~(_PHASES | Mark.SEED) | Mark.FORWARD
    if Mark.BACKWARD in mark:  # which may run forward again, for a checkpoint
        return mark & ~_PHASES | Mark.BACKWARD
    # The innermost decides, since an optimizer may run forward through a closure.
    return mark & ~_PHASES | next((each & _PHASES for each in distinct if each & _PHASES), 0)


def _makes_weights(stack: Stack, innermost_python: Frame) -> bool:
    """A batch norm also makes buffers, but not with `torch.empty`."""
    layer = _LAYER.search(_text(innermost_python))
    empty = any(frame.name.startswith("<built-in method empty ") for frame in stack)
    return layer is not None and (layer[1] != "batchnorm" or empty)


def _move_line(python: Stack) -> int:
    return next((frame.line for frame in python[:3] if _MOVE.search(_text(frame))), 0)


def _has_engine(stack: Stack) -> bool:
    return any("autograd::Engine" in frame.name for frame in stack)


class Passes(NamedTuple):
    """The passes of one phase, in order, as events."""

    start: np.ndarray
    """The first allocation of each."""
    last: np.ndarray
    """The last event that is known to lie inside it."""
    end: np.ndarray
    """The first event that is known to lie after it; the trace's length if there is none."""

    def begun(self, events: np.ndarray) -> np.ndarray:
        """How many passes have started by each event."""
        return np.searchsorted(self.start, events, "right")

    def end_of(self, events: np.ndarray) -> np.ndarray:
        """The `end` of the latest pass to have started by each event, or 0."""
        return np.append(0, self.end)[self.begun(events)]

    def last_of(self, events: np.ndarray) -> np.ndarray:
        """The `last` of the latest pass to have started by each event, or -1."""
        return np.append(-1, self.last)[self.begun(events)]


def passes_of(inside: np.ndarray, born: np.ndarray, length: int, first: np.ndarray) -> Passes:
    """The runs of allocations that are `inside`. One that is `first` always starts a pass."""
    starts = inside & (first | ~np.append(False, inside[:-1]))
    lasts = np.flatnonzero(inside & np.append((starts | ~inside)[1:], True))
    return Passes(born[starts], born[lasts], np.append(born, length)[lasts + 1])


def backward_passes(
    mark: np.ndarray, born: np.ndarray, died: np.ndarray, length: int
) -> tuple[Passes, np.ndarray]:
    """The backward passes, and which allocations are made in one.

    The arrays have a row for each allocation; `died` is `length` if it is never freed.
    """
    marked = mark & Mark.BACKWARD != 0
    # What the engine allocates for a derivative that forward asks for is part of forward.
    caller = mark[np.maximum.accumulate(np.where(marked, 0, np.arange(len(mark))))]
    marked &= (
        (caller & Mark.DERIVATIVE == 0) | (caller & Mark.FORWARD == 0) | (mark & Mark.SEED != 0)
    )
    # Old versions add gradients up outside any operator of the engine's.
    marked[1:-1] |= marked[:-2] & marked[2:] & (mark[1:-1] == 0)
    seeds = np.flatnonzero((mark & Mark.SEED != 0) & np.append(marked[1:], False))
    seeds = seeds[(mark[seeds] & Mark.PYTHON != 0) | ~marked[seeds]]
    if len(seeds) and marked[seeds[-1]] and died[seeds[-1]] > born[-1]:
        marked[seeds[-1] :] = True  # `backward` has not returned, whatever hooks it is running
    # A seed that the program holds on to says nothing about the end of its pass.
    later = np.append(born[seeds[1:]], length)
    optimizer = np.append(born[mark & Mark.OPTIMIZER != 0], length)
    later = np.minimum(later, optimizer[np.searchsorted(optimizer, born[seeds], "right")])
    seeds = seeds[died[seeds] < later]

    latest = np.searchsorted(born[seeds], born, "right")
    inside = marked | (born < np.append(0, died[seeds])[latest])
    passes = passes_of(inside, born, length, np.isin(np.arange(len(born)), seeds))
    seeded = np.searchsorted(passes.start, born[seeds])
    passes.last[seeded] = np.maximum(passes.last[seeded], died[seeds])
    passes.end[seeded] = passes.last[seeded] + 1
    return passes, inside

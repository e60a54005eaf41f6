"""The public names of `jitalloc`."""

from jitalloc import kit, memory, pools
from jitalloc.answers.contents.diff import diff
from jitalloc.answers.explain.explain import explain
from jitalloc.answers.explain.explanation import Explanation
from jitalloc.answers.pictures.report.report import report
from jitalloc.answers.result import Result
from jitalloc.answers.scaling.job import scale
from jitalloc.answers.search.capacity import min_capacity
from jitalloc.answers.search.tune import tune
from jitalloc.answers.search.tuning import Tuning
from jitalloc.answers.simulate import simulate
from jitalloc.answers.sweep.sweep import compare, sweep
from jitalloc.answers.traffic import swap_traffic
from jitalloc.errors import (
    ArgumentError,
    BoundsError,
    FileError,
    JitallocError,
    MissingExtra,
    OutOfMemory,
    StateError,
    TraceError,
)
from jitalloc.formats import read_trace, read_traces, stream_trace
from jitalloc.memory import Arena, Tensor
from jitalloc.planning import Plan, plan
from jitalloc.policies.policy import Policy
from jitalloc.policies.registry import policy, register_policy
from jitalloc.pools import CachePool, Manager, MemoryPool, SwapDevice, TensorPool
from jitalloc.recording.dry.run import dry_run
from jitalloc.recording.record import record_torch
from jitalloc.replay.observer import Observer
from jitalloc.replay.stepping.allocator import Allocator
from jitalloc.replay.stepping.memory_block import MemoryBlock
from jitalloc.traces import workloads
from jitalloc.traces.trace import Stream, Trace

__all__ = [
    "Allocator",
    "Arena",
    "ArgumentError",
    "BoundsError",
    "CachePool",
    "Explanation",
    "FileError",
    "JitallocError",
    "Manager",
    "MemoryBlock",
    "MemoryPool",
    "MissingExtra",
    "Observer",
    "OutOfMemory",
    "Plan",
    "Policy",
    "Result",
    "StateError",
    "Stream",
    "SwapDevice",
    "Tensor",
    "TensorPool",
    "Trace",
    "TraceError",
    "Tuning",
    "compare",
    "diff",
    "dry_run",
    "explain",
    "kit",
    "memory",
    "min_capacity",
    "plan",
    "policy",
    "pools",
    "read_trace",
    "read_traces",
    "record_torch",
    "register_policy",
    "report",
    "scale",
    "simulate",
    "stream_trace",
    "swap_traffic",
    "sweep",
    "tune",
    "workloads",
]

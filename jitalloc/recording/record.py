"""Records a trace from a block of PyTorch code."""

import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from jitalloc.errors import ArgumentError, MissingExtra, StateError
from jitalloc.files.source import Source
from jitalloc.formats.devices import CPU, NoEvents, device_name
from jitalloc.support.arguments import whole_number
from jitalloc.traces.origin import Origin
from jitalloc.traces.trace import Trace, assemble

_NAME = "recording"


class Recorder:
    """What `record_torch` yields."""

    def __init__(self) -> None:
        self._trace: Trace | None = None

    @property
    def trace(self) -> Trace:
        """The trace, available once the `with` block has ended, even by an exception."""
        if self._trace is None:
            raise StateError("the trace is not available until the with block has ended")
        return self._trace


@contextmanager
def record_torch(
    device: Any = None, *, stacks: bool = True, max_entries: int = 3_000_000
) -> Iterator[Recorder]:
    """Record what PyTorch allocates on a device inside the `with` block.

    `device` is `"cpu"`, `"cuda:1"`, an index or a `torch.device`; by default, the current GPU if
    there is one. A GPU is recorded through the allocator's own history, whose latest `max_entries`
    are kept (three for each block), and the CPU through the profiler. `stacks=False` leaves out
    Python's frames, and is quicker. Raises `StateError` if that history or profiler is in use.
    """
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        raise MissingExtra("record_torch needs PyTorch: run pip install torch") from error
    max_entries = whole_number(max_entries, "max_entries", 1, sys.maxsize)
    name = _device(torch, device)
    if name == CPU:
        finish = _start_profiler(torch, stacks)
    else:
        finish = _start_history(torch, name, stacks, max_entries)
    recorder = Recorder()
    try:
        yield recorder
    finally:
        try:
            recorder._trace = finish()
        except NoEvents:
            recorder._trace = assemble({"op": [], "id": [], "size": []}, Origin(_NAME, device=name))


def _device(torch: Any, device: Any) -> str:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus and (device is None or str(device) == "cuda"):
        return device_name(torch.cuda.current_device())
    name = CPU if device is None else device_name(device)
    known = [CPU, *map(device_name, range(gpus))]
    if name not in known:
        raise ArgumentError(f"cannot record {name}: PyTorch has {', '.join(known)} here")
    return name


def _start_history(torch: Any, device: str, stacks: bool, max_entries: int) -> Callable[[], Trace]:
    from jitalloc.formats.snapshot import from_object

    memory = torch.cuda.memory
    torch.cuda.init()
    if torch._C._cuda_isHistoryEnabled():
        raise StateError("PyTorch is already recording its memory history")
    context = "all" if stacks else None
    memory._record_memory_history("all", context=context, stacks="python", max_entries=max_entries)

    def finish() -> Trace:
        try:
            snapshot = memory._snapshot()
        finally:
            memory._record_memory_history(None)
        return from_object(snapshot, _NAME, device)

    return finish


def _start_profiler(torch: Any, stacks: bool) -> Callable[[], Trace]:
    from jitalloc.formats.profiler import pytorch

    if torch.autograd._profiler_enabled():
        raise StateError("PyTorch's profiler is already running")
    activities = [torch.profiler.ProfilerActivity.CPU]
    profiler = torch.profiler.profile(activities=activities, profile_memory=True, with_stack=stacks)
    profiler.start()

    def finish() -> Trace:
        profiler.stop()
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, _NAME)
            profiler.export_chrome_trace(path)
            with Source(path) as source:
                return pytorch.read(source, CPU)

    return finish

"""One function for each command. Each returns something that prints, and has `to_dict`."""

from jitalloc.traces.trace import Events
from jitalloc.replay.question import ask
from jitalloc.answers.search.capacity import least_capacity
import functools
import importlib.util
import io
import os
import sys
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

import jitalloc as ja
from jitalloc.planning.buffers import read_buffers
from jitalloc.policies.pairs import parse_pairs
from jitalloc.support.text import Answer, Section, Table
from jitalloc.units import format_size, parse_size


class _Reply(Answer):
    def __init__(self, data: dict[str, Any], *sections: Section) -> None:
        self._data, self._shown = data, list(sections)

    def to_dict(self) -> dict[str, Any]:
        return self._data

    def sections(self) -> list[Section]:
        return self._shown


def replay(arguments: Namespace) -> Any:
    """Replay a trace through an allocator."""
    return ja.simulate(*_inputs(arguments), arguments.capacity, start=arguments.start)


def explain(arguments: Namespace) -> Any:
    """Account for every reserved byte at the first failure, or at the peak."""
    options = {"start": arguments.start, "event": arguments.event}
    return ja.explain(*_inputs(arguments), arguments.capacity, **options)


def min_capacity(arguments: Namespace) -> Any:
    """Find the smallest device on which a trace runs."""
    question = ask(*_inputs(arguments))
    found, notes = least_capacity(question), question.trace.origin.remarks()
    policy = question.what_if(resized=True)
    data = {"policy": str(policy), "min_capacity": int(found), "notes": notes}
    return _Reply(data | vars(found), f"{policy}: {found.guarantee}", *notes)


def tune(arguments: Namespace) -> Any:
    """Search an allocator's settings for those that need the least memory."""
    return ja.tune(*_inputs(arguments), arguments.capacity)


def compare(arguments: Namespace) -> Any:
    """Replay one trace under several policies."""
    return sweep(Namespace(**vars(arguments) | {"file": [arguments.file]}))


def sweep(arguments: Namespace) -> Any:
    """Replay traces under every combination of policies, settings and capacities."""
    _load_plugins(arguments)
    settings = defaultdict(list)
    for name, value in (pair for text in arguments.set for pair in parse_pairs(text).items()):
        settings[name].append(value)
    traces = [_trace(arguments, file) for file in arguments.file]
    options = {"settings": settings, "workers": arguments.workers, "output": arguments.output}
    rows = ja.sweep(traces, arguments.policy, arguments.capacity, **options).to_pylist()
    sections: list[Section] = []
    for name, trace in zip(dict.fromkeys(row["trace"] for row in rows), traces, strict=True):
        runs = [row for row in rows if row["trace"] == name]
        bound = format_size(max(row["lower_bound"] or 0 for row in runs))
        header = ("policy", "capacity", "peak reserved", "failures", "system calls")
        sections.append(f"{name}: live data peaks at {bound}, the lower bound. All start fresh.")
        sections.append(Table([_cells(row) for row in runs], header, range(1, 5)))
        sections += [f"{row['policy']}: {row['error']}" for row in runs if row["error"]]
        sections += trace.origin.remarks()
    return _Reply({"runs": rows}, *sections)


def _cells(row: dict[str, Any]) -> list[str]:
    capacity = "no limit" if row["capacity"] is None else format_size(row["capacity"])
    figures = ["error"] * 3
    if not row["error"]:
        counts = (f"{row[name]:,}" for name in ("failure_count", "system_calls"))
        figures = [format_size(row["peak_reserved"]), *counts]
    return [f"{row['policy']} {row['settings']}", capacity, *figures]


def report(arguments: Namespace) -> Any:
    """Write the verdict, timeline, block map and best settings as one HTML file."""
    path = _output(arguments) or "jitalloc-report.html"
    trace, policy = _inputs(arguments)
    explanation = ja.report(trace, path, policy, arguments.capacity, start=arguments.start)
    return _Reply({"output": path} | explanation.to_dict(), explanation.verdict, f"Wrote {path}")


def plan(arguments: Namespace) -> Any:
    """Give each buffer of a MiniMalloc CSV, or of any trace, a place in one block of memory."""
    from jitalloc.formats.tables import minimalloc  # only this command needs it

    path, trace = _output(arguments), _trace(arguments, arguments.file)
    if trace.origin.format == "minimalloc":
        ids, lower, upper, size = minimalloc.read_lifetimes(_source(arguments.file))
    else:
        lower, upper, size = read_buffers(trace, None, None)
        ids = [str(event) for event in lower.tolist()]
    names = ("alignment", "planner", "time_limit", "capacity")
    found = ja.plan(lower, upper, size, **{name: getattr(arguments, name) for name in names})
    data = {name: getattr(found, name) for name in ("size", "lower_bound", "efficiency", "optimal")}
    lines = [repr(found).strip("<>"), *trace.origin.remarks()]
    if arguments.capacity is not None:
        data["fits"] = found.size <= parse_size(arguments.capacity)
        lines.append(f"It {'fits' if data['fits'] else 'does not fit'} in {arguments.capacity}.")
    if path:
        minimalloc.write_plan(path, ids, lower, upper, size, found.offsets)
        lines.append(f"Wrote {path}")
    return _Reply(data | {"offsets": found.offsets.tolist()}, *lines)


def convert(arguments: Namespace) -> Any:
    """Write any trace as Parquet, which keeps everything, or as CSV."""
    path = _output(arguments)
    if path is None:
        raise ja.ArgumentError("name the file to write: jitalloc convert FILE OUTPUT")
    trace = _trace(arguments, arguments.file)
    trace.write(path)
    notes = trace.origin.remarks()
    data = {"output": path, "format": trace.origin.format, "notes": notes}
    return _Reply(data, f"Wrote {path}", *notes)


def _output(arguments: Namespace) -> str | None:
    if arguments.target and arguments.output:
        raise ja.ArgumentError("the output is given twice")
    path = arguments.target or arguments.output
    if path and os.path.realpath(path) == os.path.realpath(arguments.file):
        raise ja.ArgumentError(f"{path} is the input: choose another name for the output")
    return path


def _trace(arguments: Namespace, file: str) -> Events:
    if arguments.stream and file == "-":
        raise ja.ArgumentError("standard input cannot be streamed, since it is read only once")
    if arguments.stream:
        return ja.stream_trace(file)
    device = arguments.device
    device = int(device) if device and device.isdecimal() else device
    return ja.read_trace(_source(file), device)


def _source(file: str) -> Any:
    """Something that can be read more than once, which a pipe cannot."""
    return (
        io.BytesIO(_drained(file))
        if file == "-" or (os.path.exists(file) and Path(file).is_fifo())
        else file
    )


@functools.cache
def _drained(pipe: str) -> bytes:
    return sys.stdin.buffer.read() if pipe == "-" else Path(pipe).read_bytes()


def _inputs(arguments: Namespace) -> tuple[Events, ja.Policy]:
    _load_plugins(arguments)
    policy = arguments.policy and ja.policy(arguments.policy)  # refuse a bad name before reading
    trace = _trace(arguments, arguments.file)
    policy = policy or ask(trace).named
    for text in arguments.set:
        policy = ja.policy(policy, text)
    return trace, policy


def _load_plugins(arguments: Namespace) -> None:
    for number, file in enumerate(arguments.plugin):
        name = f"jitalloc_plugin_{number}_{Path(file).stem}"
        spec = importlib.util.spec_from_file_location(name, os.path.abspath(file))
        if spec is None or spec.loader is None or not os.path.isfile(file):
            raise ja.FileError(f"{file} is not a Python file")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except Exception as error:
            raise ja.ArgumentError(f"{file} raised {type(error).__name__}: {error}") from error

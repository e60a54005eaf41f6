"""Turns parsed options into the library's arguments."""

import importlib.util
import os
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jitalloc as ja
from jitalloc.support.arguments import is_folder, listed

if TYPE_CHECKING:
    from jitalloc.traces.trace import Events


def output_path(arguments: Namespace) -> str | None:
    if arguments.target and arguments.output:
        raise ja.ArgumentError("the output is given twice")
    path = arguments.target or arguments.output
    refuse_input_as_output(path, [arguments.file])
    return path


def refuse_input_as_output(output: str | None, files: Iterable[str]) -> None:
    if output and _real_path(output) in map(_real_path, files):
        raise ja.ArgumentError(f"{output} is the input: choose another name for the output")


def _real_path(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))


def read(arguments: Namespace, file: str) -> "Events":
    if arguments.stream and file == "-":
        raise ja.ArgumentError("standard input cannot be streamed, since it is read only once")
    if arguments.stream:
        return ja.stream_trace(file, device(arguments))
    return ja.read_trace(source(file), device(arguments))


def device(arguments: Namespace) -> int | str | None:
    name = arguments.device
    return int(name) if name and name.isdecimal() else name


def source(file: str) -> Any:
    """What `read_trace` takes for a FILE argument."""
    if file != "-":
        return file
    if sys.stdin is None:
        raise ja.FileError("cannot read standard input: it is closed")
    return sys.stdin.buffer


def is_job(arguments: Namespace) -> bool:
    """Whether the arguments name several traces: files, a folder or all of a file's devices."""
    files = listed(arguments.file)
    return len(files) > 1 or is_folder(files[0]) or arguments.device == "all"


def read_job(arguments: Namespace) -> dict[str, "ja.Trace"]:
    """The traces by name, for arguments of which `is_job` is true."""
    if arguments.stream:
        raise ja.ArgumentError("--stream reads one device of one file, and not a whole job")
    files, chosen = listed(arguments.file), device(arguments)
    given = files if len(files) > 1 else source(files[0])
    return ja.read_traces(given, None if chosen == "all" else chosen)


def named_policy(arguments: Namespace) -> "ja.Policy | None":
    """Run the plug-ins, and look up `--policy`. Call it before slow work, to refuse a bad name."""
    load_plugins(arguments)
    return ja.policy(arguments.policy) if arguments.policy else None


def with_settings(
    arguments: Namespace, policy: "ja.Policy | None", trace: Any
) -> "ja.Policy | None":
    """The policy, or else the trace's own, with `--set`. None if neither option is given."""
    from jitalloc.replay.question import ask

    for text in arguments.set:
        policy = ja.policy(policy or ask(trace).named, text)
    return policy


def limit_setting(given: str) -> str:
    """What `--limit` stands for in `--set`."""
    if not os.path.isfile(given):
        return f"memory_limit={given}"
    from jitalloc.answers.explain.reading import trace_or_message

    if not (limit := getattr(trace_or_message(given), "figures", {}).get("limit")):
        raise ArgumentTypeError(f"{given} has no error that says how much memory is allowed")
    return f"memory_limit={limit}"


def trace_and_policy(arguments: Namespace, trace: Any = None) -> tuple[Any, "ja.Policy | None"]:
    """The trace is read, unless it is given."""
    policy = named_policy(arguments)
    if trace is None and is_job(arguments):
        trace = read_job(arguments)
    elif trace is None:
        with compiling_while_reading(arguments):
            trace = read(arguments, listed(arguments.file)[0])
    return trace, with_settings(arguments, policy, trace)


def compiling_while_reading(arguments: Namespace) -> AbstractContextManager[None]:
    """A snapshot's reader takes long to compile, and its replay will need PyTorch's allocator."""
    if arguments.policy or {".pickle", ".pkl"}.isdisjoint(Path(listed(arguments.file)[0]).suffixes):
        return nullcontext()
    from jitalloc.policies.compiling import compiling_meanwhile
    from jitalloc.support.threads import cores

    return compiling_meanwhile(ja.policy("torch-caching"), cores())


def load_plugins(arguments: Namespace) -> None:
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

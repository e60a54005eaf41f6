"""Names the place in a program that a stack points to."""

import re

from jitalloc.traces.origin import Stack

_LIBRARY = re.compile(r"(site|dist)-packages|[/\\]lib[/\\]python[\d.]*[/\\]|[/\\]Lib[/\\]|^<frozen")
_PYTHON = re.compile(r"\.(py|ipynb)$|^<(ipython|stdin|string)")
_EVALUATE = "autograd::engine::evaluate_function: "


def source_line(stack: Stack) -> str:
    """The innermost line of the user's own code; failing that, the best that the stack has."""
    python = [frame for frame in stack if _PYTHON.search(frame.filename)]
    own = [frame for frame in python if not _LIBRARY.search(frame.filename)]
    if stack and not any(frame.filename or "(" in frame.name for frame in stack):
        return _operator([frame.name for frame in stack])
    if not python and any("::" in frame.name for frame in stack):
        backward = any("autograd::Engine" in frame.name for frame in stack)
        return "(the backward pass, in C++)" if backward else "(C++ code)"
    for frame in (own or python or stack)[:1]:
        place = f"{frame.filename}:{frame.line}" if frame.line else frame.filename.strip("?")
        return f"{place} in {frame.name}" if place and frame.name else place or frame.name
    return ""


def _operator(names: list[str]) -> str:
    """A profiler's stack is operators: name the one that the program called, and its caller."""
    at = max((at for at, name in enumerate(names) if name.startswith("aten::")), default=0)
    callers = [name.removeprefix(_EVALUATE) for name in names[at + 1 : at + 2]]
    return " in ".join([names[at], *callers])

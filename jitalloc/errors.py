"""Every error that jitalloc raises, each also the built-in that a Python user would catch."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class JitallocError(Exception):
    """The base of all of jitalloc's errors."""


class TraceError(JitallocError, ValueError):
    """A trace that cannot be read or is inconsistent. The message names the place."""


class OutOfMemory(JitallocError, MemoryError):
    """An allocation that could not be served. The allocator remains usable."""


class ArgumentError(JitallocError, ValueError):
    """An argument or setting that is unknown, out of range or of no use in this call."""


class BoundsError(ArgumentError, IndexError):
    """A slice or range that lies outside its object."""


class StateError(JitallocError, RuntimeError):
    """A call that the object's present state does not allow, or a heap that is corrupt."""


class FileError(JitallocError, OSError):
    """A file or folder that cannot be opened, written or made large enough."""


class MissingExtra(JitallocError, ImportError):
    """An optional dependency that is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the install command."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f'this needs {module}: run pip install ".[{extra}]" in the jitalloc folder'
        ) from error


def unknown_name(kind: str, name: object, known: Iterable[str]) -> ArgumentError:
    """The error for a name that is not among `known`, suggesting those that it may stand for."""
    names = sorted(known)
    given, by_lower_case = str(name).lower(), {each.lower(): each for each in names}
    nearest = [each for each in by_lower_case if given and each.startswith(given)]
    if not 1 <= len(nearest) <= 2:
        nearest = difflib.get_close_matches(given, by_lower_case, n=1, cutoff=0.4)
    suggested = " or ".join(repr(by_lower_case[each]) for each in nearest)
    hint = f": did you mean {suggested}?" if nearest else ""
    return ArgumentError(f"unknown {kind} {name!r}{hint} (known: {', '.join(names) or 'none'})")

"""Chooses one device of a file that holds several."""

import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from jitalloc.errors import ArgumentError, TraceError
from jitalloc.traces.trace import Trace

CPU = "cpu"
HOST = (CPU, "gpu_pinned")
_MOST_LISTED = 16


class NoEvents(TraceError):
    """A file that is valid, but holds nothing for the wanted device."""


class Activity(NamedTuple):
    """What a file holds for one device."""

    failed: bool
    events: int
    reserved: int = 0


def device_name(device: object) -> str:
    """`"cpu"`, `"cuda:N"` or the like, from an index, from text or from a `torch.device`."""
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        return f"cuda:{device}"
    text = str(device).strip().lower()
    if re.fullmatch(r"cpu(:0)?", text):
        return CPU
    if match := re.fullmatch(r"(?:(?:cuda|gpu):)?(\d{1,9})|cuda|gpu", text):
        return f"cuda:{int(match[1] or 0)}"
    if isinstance(device, str) or ":" in text:
        return text
    raise ArgumentError(f"device must be an index or text such as 'cuda:1' or 'cpu', not {text}")


class Devices(NamedTuple):
    """A file that has been parsed, and can now give the trace of any of its devices."""

    source: str
    present: Mapping[str, Activity]
    build: Callable[[str], Trace]
    """Makes the trace of a device that is present."""
    is_named: bool = True
    """False if the file does not say which device its one trace is of."""

    def choose(self, wanted: object) -> Trace:
        """One device's trace, with a note if the caller did not choose among several.

        The default is a device that ran out of memory, or else the busiest GPU, or else the CPU.
        Raises `TraceError`, listing the devices present, if the wanted one is not among them.
        """
        present = self.present
        if wanted is not None and self.is_named:
            name = device_name(wanted)
            if name not in present:
                problem = f"there is no device {name}; it has {name_list([*present])}"
                raise NoEvents(f"{self.source}: {problem}")
            return self.build(name)
        name = max(present, key=lambda key: (present[key].failed, key not in HOST, present[key]))
        trace = self.build(name)
        if others := [other for other in present if other != name]:
            why = "the busiest GPU" if CPU in others and name not in HOST else "the busiest device"
            why = "which ran out of memory" if present[name].failed else why
            note = (
                f"This is {name}, {why}. The file also has {name_list(others)}: choose by device."
            )
            add_notes(trace, note)
        return trace


def add_notes(trace: Trace, *notes: str) -> None:
    """Put notes before the others of a trace that has just been read."""
    trace.origin = replace(trace.origin, notes=(*notes, *trace.origin.notes))


def name_list(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more

"""Chooses one device of a file that holds several."""

import numbers
import re
from collections.abc import Mapping
from typing import NamedTuple

from jitalloc.errors import ArgumentError, TraceError

CPU = "cpu"
_HOST = (CPU, "gpu_pinned")
_LISTED = 16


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


def choose_device(
    source: str, present: Mapping[str, Activity], wanted: object
) -> tuple[str, tuple[str, ...]]:
    """The device to read, and a note if the caller did not choose among several.

    The default is a device that ran out of memory, or else the busiest GPU, or else the CPU.
    Raises `TraceError`, listing the devices present, if the wanted one is not among them.
    """
    if wanted is not None:
        name = device_name(wanted)
        if name not in present:
            raise NoEvents(f"{source}: there is no device {name}; it has {_listed([*present])}")
        return name, ()
    name = max(present, key=lambda key: (present[key].failed, key not in _HOST, present[key]))
    others = [other for other in present if other != name]
    if not others:
        return name, ()
    why = "the busiest GPU" if CPU in others and name not in _HOST else "the busiest device"
    why = "which ran out of memory" if present[name].failed else why
    return name, (f"This is {name}, {why}. The file also has {_listed(others)}: choose by device.",)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more

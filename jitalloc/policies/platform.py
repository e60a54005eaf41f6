"""Where an allocator ran, which decides what a user can set and how."""

from typing import Any, NamedTuple


class Platform(NamedTuple):
    """The defaults stand for "not known"."""

    framework: str = ""
    """As in `Origin.framework`."""
    on_cpu: bool = False
    windows: bool = False
    other_settings: tuple[tuple[str, Any], ...] = ()
    """Those in the user's line that change no placement, which a new line must keep."""


class Share(NamedTuple):
    """The part of a device to which a framework holds its allocator."""

    owner: str
    variable: str
    """The environment variable that changes it."""
    default: float

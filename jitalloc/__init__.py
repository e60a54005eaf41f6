"""Replay allocation traces through exact, compiled models of real allocators.

The public names are listed in `api.py`. They are imported on first use, so that a command that
replays nothing does not wait for Numba.
"""

import importlib
import importlib.util
import threading
from typing import TYPE_CHECKING, Any

from jitalloc.support.forks import wait_before_fork

if TYPE_CHECKING:
    from jitalloc.api import *  # noqa: F403

__version__ = "0.1.0"

_IMPORTING = threading.RLock()
wait_before_fork(_IMPORTING)


def __getattr__(name: str) -> Any:
    with _IMPORTING:
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        api = importlib.import_module(f"{__name__}.api")
    if name != "__all__" and name not in api.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(api, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]

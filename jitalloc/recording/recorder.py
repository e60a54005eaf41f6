"""What `record_torch` and `dry_run` have in common."""

import importlib
import threading
from typing import Any

from jitalloc.errors import MissingExtra, StateError
from jitalloc.traces.trace import Trace

DRY_RUN = threading.Lock()
"""Held during a dry run, which replaces parts of PyTorch for the whole process."""


class Recorder:
    """What a `with` block that records yields."""

    def __init__(self) -> None:
        self._trace: Trace | None = None

    @property
    def trace(self) -> Trace:
        """The trace, available once the `with` block has ended, even by an exception."""
        if self._trace is None:
            raise StateError("the trace is not available until the with block has ended")
        return self._trace


def import_torch(caller: str) -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise MissingExtra(f"{caller} needs PyTorch: run pip install torch") from error

"""A progress bar for long work, and a way for Ctrl-C to reach the threads that do it."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any, TypeVar

Item = TypeVar("Item")

_DELAY = 0.5
"""Seconds before a bar appears, so that quick work draws nothing."""


class _ThreadState(threading.local):
    has_bar = False
    cancelled: threading.Event | None = None


_STATE = _ThreadState()


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class _Bar:
    def __init__(self, label: str, total: int | None) -> None:
        self._label, self._total, self._done = label, total, 0
        self._due = time.monotonic() + _DELAY
        self._display: Any = None

    def advance(self, steps: int) -> None:
        self._done += steps
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + 0.1
        from rich.console import Console
        from rich.progress import Progress

        if self._display is None:
            console = Console(stderr=True, force_jupyter=False, force_terminal=True)
            self._display = Progress(console=console, auto_refresh=False)
            self._task = self._display.add_task(self._label, total=self._total)
        self._display.update(self._task, completed=self._done)
        # One line redrawn with a carriage return shows alike in a terminal and in a notebook.
        with self._display.console.capture() as line:
            self._display.console.print(self._display.get_renderable(), end="")
        print("\r" + line.get().rstrip("\n"), end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._display is not None:
            blank = " " * (self._display.console.width - 1)
            print(f"\r{blank}\r", end="", file=sys.stderr, flush=True)


def check_cancelled(steps: int = 0) -> None:
    """Raise `CancelledError` if this thread's work is no longer wanted.

    It takes `steps` so that it can stand in for the function that `progress` gives.
    """
    if _STATE.cancelled is not None and _STATE.cancelled.is_set():
        raise CancelledError


@contextlib.contextmanager
def progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each number of steps done. Nested calls draw no bar."""
    if (
        _STATE.has_bar
        or threading.current_thread() is not threading.main_thread()
        or not _is_interactive()
    ):
        yield check_cancelled
        return
    bar, _STATE.has_bar = _Bar(label, total), True
    try:
        yield bar.advance
    finally:
        _STATE.has_bar = False
        bar.close()


def stop_when(cancelled: threading.Event) -> None:
    """Make this thread's work raise `CancelledError` at its next step once the event is set."""
    _STATE.cancelled = cancelled


def counted(items: Iterable[Item], advance: Callable[[int], None]) -> Iterator[Item]:
    """The items, each counted as one step of progress."""
    for item in items:
        advance(1)
        yield item

"""Keeps a forked child from inheriting a lock that another thread holds."""

# These two register fork hooks when imported. If another thread imported them while a fork waited
# for it, their hooks for after the fork would run without their hooks for before it.
import concurrent.futures.thread  # noqa: F401
import logging  # noqa: F401
import os
import threading
from typing import Any

_LOCKS: list[Any] = []
_FORKING = threading.local()


def wait_before_fork(lock: Any) -> None:
    """From now on a fork waits for this reentrant lock, and both processes then let go of it.

    A thread that holds it may take the locks that were added earlier, but not later ones.
    """
    _LOCKS.append(lock)


def _acquire() -> None:
    _FORKING.held = held = list[Any]()
    while len(held) < len(_LOCKS):  # an import that this waits for may add more locks
        _release()
        for lock in _LOCKS[::-1]:
            lock.acquire()
            held.append(lock)


def _release() -> None:
    held = getattr(_FORKING, "held", [])
    while held:
        held.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)

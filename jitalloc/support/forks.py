"""Keeps a forked child from inheriting a lock that another thread holds."""

import os
import threading
from typing import Any


def wait_before_fork(lock: Any) -> None:
    """From now on a fork waits for this reentrant lock, and both processes then let go of it."""
    forking = threading.local()

    def acquire() -> None:
        lock.acquire()
        forking.holds = True

    def release() -> None:
        if vars(forking).pop("holds", False):  # else the fork began before these hooks were there
            lock.release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=acquire, after_in_parent=release, after_in_child=release)

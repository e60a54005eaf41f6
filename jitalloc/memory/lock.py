"""The one lock of all arenas and system allocators.

A finalizer can enter any arena from inside any other, so a lock for each could deadlock. A fork
waits for it, so the child never inherits half an event.
"""

import os
import threading

LOCK = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )

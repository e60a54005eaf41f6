"""The one lock of all arenas and system allocators.

A finalizer can enter any arena from inside any other, so a lock for each could deadlock. A fork
waits for it, so the child never inherits half an event.
"""

import threading

from jitalloc.support.forks import wait_before_fork

LOCK = threading.RLock()

wait_before_fork(LOCK)

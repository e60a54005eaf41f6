"""Tells the program's `empty_cache()`, which has no entry, from the allocator's own releases.

Both show only as a run of entries that give memory back. A replay repeats the program's, and
works out the allocator's afresh.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from jitalloc.formats.snapshot.segments import Rewound
from jitalloc.formats.snapshot.settings import Settings
from jitalloc.formats.snapshot.tables import ALLOC, FREE, OOM, SEGMENT_FREE, UNMAP, Snapshot
from jitalloc.policies.torch_caching.pools import SMALL_SEGMENT


class _Release(NamedTuple):
    """A run of consecutive entries that give memory back."""

    calls: slice
    """Its rows in the rewound calls."""
    stack: int
    cause: int | None
    """The allocation that follows and needs memory, and so might have caused it."""
    obtained: int
    """The bytes that this allocation got from the system."""


def program_releases(snapshot: Snapshot, rewound: Rewound, settings: Settings) -> list[slice]:
    """The rows of the rewound calls that each `empty_cache()` accounts for."""
    classifier = _Classifier(snapshot, rewound, settings)
    judged = [(run, classifier.is_empty_cache(run)) for run in classifier.runs()]
    # An undecided run is the program's if a run before a request of the same size is known to be.
    size = snapshot.entries.size
    known_sizes = {size[run.cause] for run, verdict in judged if verdict and run.cause is not None}
    return [
        run.calls
        for run, verdict in judged
        if verdict or (verdict is None and size[run.cause] in known_sizes)
    ]


class _Classifier:
    def __init__(self, snapshot: Snapshot, rewound: Rewound, settings: Settings) -> None:
        self._entries, self._stacks = snapshot.entries, snapshot.stacks
        self._rewound, self._settings = rewound, settings
        self._stacks_of, self._in_empty_cache = snapshot.stacks_of, cache(self._names_empty_cache)

    def _names_empty_cache(self, stack: int) -> bool:
        names = (frame.name for frame in self._stacks.stacks[stack])
        return any(name == "empty_cache" or "emptyCache" in name for name in names)

    def runs(self) -> list[_Release]:
        action, calls = self._entries.action, self._rewound.calls
        rows = np.flatnonzero(action[calls] >= SEGMENT_FREE)
        if not len(rows):
            return []
        stacks = self._stacks_of(calls[rows]).tolist()
        named = np.array([self._in_empty_cache(stack) for stack in stacks])
        cuts = np.flatnonzero((np.diff(calls[rows]) > 1) | (named[1:] != named[:-1])) + 1
        firsts, lasts = np.append(0, cuts), np.append(cuts, len(rows)) - 1

        # Within one allocation there are only completed frees and calls to the system.
        others = np.append(np.flatnonzero((action < FREE) | (action > UNMAP)), len(action))
        following = others[np.searchsorted(others, calls[rows[lasts]])]
        got = np.append(0, np.cumsum(np.maximum(self._rewound.change, 0)))
        obtained = got[np.searchsorted(calls, following)] - got[rows[lasts]]
        kind = np.append(action, FREE)[following]
        needs_memory = (kind == OOM) | ((kind == ALLOC) & (obtained > 0))
        return [
            _Release(
                slice(rows[first], rows[last] + 1), stacks[first], entry if needs else None, size
            )
            for first, last, entry, needs, size in zip(
                firsts, lasts, following.tolist(), needs_memory, obtained.tolist(), strict=True
            )
        ]

    def is_empty_cache(self, run: _Release) -> bool | None:
        """Whether the program asked for this release; None if its entries do not decide that."""
        if run.cause is None or self._in_empty_cache(run.stack):
            return True
        if self._entries.action[run.cause] == OOM:
            return False
        of_cause = run.stack and int(self._stacks_of(np.array([run.cause]))[0])
        same_call = run.stack == of_cause if of_cause else None
        given = -self._rewound.change[run.calls]
        ordinary = self._entries.action[self._rewound.calls[run.calls.start]] == SEGMENT_FREE
        collects = "garbage_collection_threshold" in self._settings.changed
        if ordinary and collects and given.min() > SMALL_SEGMENT and same_call is not False:
            return False  # garbage collection happens even when the system has memory
        if ordinary and int(given.min()) >= self._settings.max_split and same_call:
            return False  # giving back oversize blocks alone is not what empty_cache() does
        needed = max(run.obtained, int(self._entries.size[run.cause]))
        if self._rewound.reserved_before[run.calls.start] + needed <= self._rewound.peak_reserved:
            return True  # the system gave more at another time, so it had no reason to refuse
        return None if same_call is None else not same_call

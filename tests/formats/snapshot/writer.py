"""Makes snapshots as PyTorch writes them: by hand, or by running a plain caching allocator."""

import base64
import io
import json
import pickle
import random
from collections.abc import Mapping

import numpy as np

from jitalloc.files.unpickle import Items
from jitalloc.formats import read_trace

MiB = 1 << 20
BASE = 0x7F00_0000_0000
ALLOC, FREE, RELEASE = range(3)


def frames(*names):
    return [{"filename": "train.py", "line": len(name), "name": name} for name in names]


def entry(action, offset, size, **more):
    return {"action": action, "addr": BASE + offset, "size": size, "stream": 0} | more


def oom(size, device_free, **more):
    return {"action": "oom", "size": size, "stream": 0, "device_free": device_free} | more


def frees(offset, size, **more):
    return [entry(action, offset, size, **more) for action in ("free_requested", "free_completed")]


def segment(offset, size, live=(), **more):
    """`live` holds each block's offset, size and request, and perhaps a dictionary of more keys."""
    blocks, at = [], offset
    for start, length, requested, *keys in [*sorted(live), (offset + size, 0, 0)]:
        if start > at:
            gap = {"address": BASE + at, "size": start - at, "state": "inactive"}
            blocks.append(gap | {"requested_size": 12345678, "frames": []})
        if length:
            block = {"address": BASE + start, "size": length, "requested_size": requested}
            blocks.append(block | {"state": "active_allocated", "frames": []} | dict(*keys))
        at = start + length
    return {
        "device": 0,
        "address": BASE + offset,
        "total_size": size,
        "stream": 0,
        "segment_type": "small" if size == 2 * MiB else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "blocks": blocks,
    } | more


def snapshot(segments=(), entries=(), **settings):
    data = {"segments": list(segments), "device_traces": [list(entries)]}
    return data | ({"allocator_settings": settings} if settings else {})


def page(data):
    padded = pickle.dumps(data)
    padded += b"\0" * (3 - len(padded) % 3)
    files = json.dumps([{"name": "snapshot.pickle", "base64": base64.b64encode(padded).decode()}])
    return f'\n<!DOCTYPE html>\n<body>\n<script type="module">\nconst local_files = {files}\n'


def read_bytes(data, device=None):
    return read_trace(io.BytesIO(data), device)


def as_lists(value):
    """Plain data, or what `load_plain` makes of it, with lists and dictionaries throughout."""
    if isinstance(value, Mapping):
        return {key: as_lists(item) for key, item in value.items()}
    return list(map(as_lists, value)) if isinstance(value, list | tuple | Items) else value


def contents(trace):
    """All that a trace holds but its name, in a form that compares."""
    origin = trace.origin
    columns = {name: trace[name].tolist() for name in trace.columns if name != "stack"}
    recording = {
        name: value.tolist() if isinstance(value, np.ndarray) else value
        for name, value in (vars(origin.recording) if origin.recording else {}).items()
    }
    stacks = [origin.stacks[number] for number in trace["stack"]]
    return columns, recording, stacks, origin.device, origin.repairs, origin.notes


class Job:
    """A random job on a best-fit allocator with PyTorch's default rules.

    `states` has the segments and live blocks after each call, by the number of entries so far.
    """

    def __init__(self, seed, calls=200, depth=3, keep_states=True):
        self.entries, self.segments, self.live = [], {}, {}
        self.states = {0: ({}, {})}
        self._next, rng = 0, random.Random(seed)
        pool = frames(*(f"layer_{index}" for index in range(10 * depth)))
        self._sites = [pool[:depth:2] + rng.sample(pool, depth // 2) for _ in range(100)]
        for self._call in range(calls):
            if rng.random() < 0.02:
                self._empty_cache()
            elif rng.random() < len(self.live) / 40:
                self._free(rng.choice(list(self.live)))
            else:
                self._alloc(int(2 ** rng.uniform(*rng.choice([(0, 20), (20, 24.5)]))))
            if keep_states:
                self.states[len(self.entries)] = dict(self.segments), dict(self.live)

    def _record(self, actions, offset, size, stack=None):
        stack = stack or list(self._sites[self._call % len(self._sites)])
        for action in actions:
            self.entries.append(entry(action, offset, size, time_us=self._call, frames=stack))
        return stack

    def _inside(self, start):
        return sorted(at for at in self.live if start <= at < start + self.segments[start])

    def _gaps(self, small):
        for start, size in self.segments.items():
            if (size == 2 * MiB) == small:
                at = start
                for block in self._inside(start):
                    yield block - at, at
                    at = block + self.live[block][0]
                yield start + size - at, at

    def _alloc(self, request):
        size = -(-request // 512) * 512
        small = size <= MiB
        room, at = min((gap for gap in self._gaps(small) if gap[0] >= size), default=(0, 0))
        if not room:
            large = 20 * MiB if size < 10 * MiB else -(-size // (2 * MiB)) * 2 * MiB
            room, at = 2 * MiB if small else large, self._next
            self.segments[at], self._next = room, at + room
            self._record(["segment_alloc"], at, room)
        stack = self._record(["alloc"], at, request)
        self.live[at] = size if small or room - size > MiB else room, request, {"frames": stack}

    def _free(self, at):
        self._record(["free_requested", "free_completed"], at, self.live.pop(at)[1])

    def _empty_cache(self):
        for start in [start for start in self.segments if not self._inside(start)]:
            self._record(["segment_free"], start, self.segments.pop(start), frames("empty_cache"))

    def snapshot(self, first=0):
        """As a ring that kept the entries from `first` on."""
        segments = [
            segment(start, size, [(at, *self.live[at]) for at in self._inside(start)])
            for start, size in sorted(self.segments.items())
        ]
        return snapshot(segments, self.entries[first:])

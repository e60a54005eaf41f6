"""Writes what a replay did as a PyTorch snapshot, with segments at addresses of our choosing."""

import jitalloc as ja


def snapshot_of(trace, policy, bases, capacity=None, begin=0):
    """Ordinary segments only. Entries start at event `begin`; `bases(n)` places segment n."""
    allocator, entries, live, segments = ja.Allocator(policy, capacity), [], {}, {}

    def note(action, address, size):
        entries.append({"action": action, "addr": address, "size": size, "stream": 0})

    for event, (op, id, size) in enumerate(
        zip(trace.op, trace.id, trace.size.tolist(), strict=True)
    ):
        if event == begin:
            entries.clear()
        if op == 1 and id in live:
            handle, address, size = live.pop(id)
            allocator.free(handle)
            note("free_requested", address, size)
            note("free_completed", address, size)
        elif op == 0:
            try:
                handle = allocator.allocate(size)
            except ja.OutOfMemory:
                handle = None
            before, segments, table = segments, {}, allocator.blocks()
            for number, length in zip(
                table["segment"].tolist(), table["size"].tolist(), strict=True
            ):
                segments[number] = segments.get(number, 0) + length
            for number in before.keys() - segments.keys():
                note("segment_free", bases(number), before[number])
            for number in segments.keys() - before.keys():
                note("segment_alloc", bases(number), segments[number])
            if handle is None:
                free = capacity - allocator.stats().reserved
                entries.append({"action": "oom", "device_free": free, "size": size, "stream": 0})
            else:
                block = allocator.block(handle)
                live[id] = handle, bases(block.segment) + block.offset, size
                note("alloc", *live[id][1:])

    final = {
        number: {
            "device": 0,
            "address": bases(number),
            "total_size": size,
            "stream": 0,
            "blocks": [],
        }
        | {"segment_type": "small" if size == 2**21 else "large"}
        for number, size in segments.items()
    }
    table = {name: column.tolist() for name, column in allocator.blocks().items()}
    for number, _, size, requested, state, _ in zip(*table.values(), strict=True):
        state = "inactive" if state == "free" else "active_allocated"
        final[number]["blocks"].append({"size": size, "requested_size": requested, "state": state})
    ordered = sorted(final.values(), key=lambda segment: segment["address"])
    return {"segments": ordered, "device_traces": [entries]}


def falling(number):
    return (1 << 46) - (number << 32)

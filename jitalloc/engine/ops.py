"""The codes in a trace's `op` and `call` columns."""

OP_ALLOC, OP_FREE, OP_RELEASE = range(3)
OP_NAMES = ("alloc", "free", "release")

OP_ADOPT = 3
"""Known to the replay alone: an allocation whose block a recorded start has already placed."""

MALLOC, CALLOC, REALLOC, MMAP = range(4)
"""A realloc is a free and then an allocation, both marked `REALLOC`."""

"""Files about memory that people bring, but that hold no trace which jitalloc can read."""

import re

from jitalloc.files.source import Source

_NO_BLOCKS = "which has totals over time but not each block's allocation and free"
_FOR_MALLOC = "record with valgrind --trace-malloc=yes, mtrace or Memray instead"
_KINDS = {
    r"v [0-9a-f]+ [0-9a-f]+\n[xXI] |reading file .{0,999}heaptrack|"
    r'reading file ".{0,999}please wait': (
        f"it is from heaptrack, whose files jitalloc cannot read; {_FOR_MALLOC}"
    ),
    r"\s*\[\s*\[\s*[-\d][-\d.,\s]*(?:\]\s*,\s*\[\s*[-\[\d]|\Z)|"
    r"\s*<.{0,999}GPU Memory Timeline": (
        f"it looks like the output of PyTorch's export_memory_timeline, {_NO_BLOCKS}; save the "
        "same profile with export_chrome_trace instead"
    ),
    r"desc: [^\n]*\ncmd: [^\n]*\ntime_unit: ": f"it is from Massif, {_NO_BLOCKS}; {_FOR_MALLOC}",
    r"heap_v2/\d|heap profile: +\d+: ": (
        f"it is a heap profile of jemalloc or gperftools, which is one moment; {_FOR_MALLOC}"
    ),
}


def refuse_unusable(source: Source) -> None:
    """Raise `NotATrace`, naming the tool and what to record instead, for such a file."""
    for start, problem in _KINDS.items():
        if re.match(start, source.head_text, re.DOTALL):
            raise source.not_a_trace(problem)

"""Finds the columns of a table by name, however people spell them."""

import re
from collections.abc import Iterable, Sequence

EVENT = ("op", "id", "size")
"""The columns that every trace has."""
REPLAYED = (*EVENT, "stream", "pool", "free_requested")
"""The columns that affect a replay. CSV holds only these."""

_OTHER_NAMES = {
    **dict.fromkeys(("operation", "action"), "op"),
    **dict.fromkeys(("blockid", "bufferid", "allocid", "allocationid"), "id"),
    **dict.fromkeys(("bytes", "nbytes", "sizebytes", "sizeinbytes", "sizeb"), "size"),
    "streamid": "stream",
    "poolid": "pool",
}


def _key(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def count_mentions(line: str, wanted: Sequence[str]) -> int:
    """The most of these columns that a line could name. It is far quicker than splitting it."""
    text = line.lower()
    others = {name for other, name in _OTHER_NAMES.items() if other in text}
    return sum(name in text or name in others for name in wanted)


def find_columns(header: Iterable[object], wanted: Sequence[str]) -> dict[str, list[int]]:
    """Where each wanted column stands. Its own name wins over any other name for it."""
    keys = [_key(name) for name in header]
    found = {}
    for name in wanted:
        own = _key(name)
        positions = [at for at, key in enumerate(keys) if key == own]
        positions = positions or [at for at, k in enumerate(keys) if _OTHER_NAMES.get(k) == name]
        if positions:
            found[name] = positions
    return found


def problem_with(found: dict[str, list[int]], required: Sequence[str]) -> str:
    """What is wrong with a header: a column that is missing or repeated. Empty if nothing is."""
    for name in required:
        if name not in found:
            return f"there is no {name} column; the columns needed are {', '.join(required)}"
    for name, positions in found.items():
        if len(positions) > 1:
            return f"columns {positions[0] + 1} and {positions[1] + 1} both give the {name}"
    return ""

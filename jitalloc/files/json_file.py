"""Decodes a large JSON file into a known shape, skipping all else, in bounded memory."""

import re
from typing import Any

import msgspec
import numpy as np

from jitalloc.files.source import Source
from jitalloc.units import MiB

MIN_CONTAINER = 8
"""The fewest bytes for each object or array, past the first `_ANY_CONTAINERS`."""
_ANY_CONTAINERS = 1_000_000

INVALID_JSON = "replaced bytes and numbers that JSON does not allow"
_NOT_A_NUMBER = re.compile(rb"(?<=[:,\[]) ?-?(?:inf|nan|Infinity|NaN)(?=\s{0,16}[,}\]])")
_UNESCAPED_NAME = re.compile(
    rb'(?<="name": ")(?![^"\\\n\t]*"\s*(?:\}|,\s*"[\w ]{1,40}"\s*:))'
    rb'(?:(?!"name": ").){1,65536}?(?=",\s*"pid":)',
    re.DOTALL,
)
"""An event's name that holds a quotation mark, a backslash, a tab or a line end."""
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def decode_json(
    source: Source, shape: Any, what: str, repairs: dict[str, int] | None = None
) -> Any:
    """The file as `shape`. `what` names it in a `TraceError`.

    If `repairs` is given, bytes and numbers that JSON forbids are replaced, and counted there.
    """
    data = source.read_utf8()
    _refuse_dense(source, data)
    try:
        try:
            return msgspec.json.decode(data, type=shape, strict=False)
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeError):
            if repairs is None:
                raise
            data, repairs[INVALID_JSON] = _repair(data)
        return msgspec.json.decode(data, type=shape, strict=False)
    except RecursionError:
        raise source.error("its JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise source.error(f"it is not a valid {what}: {error}") from None


def _refuse_dense(source: Source, data: bytes) -> None:
    """Refuse JSON with too many objects: the two bytes of `{}` become a hundred in memory."""
    count = 0
    codes = np.frombuffer(data, np.uint8)
    for start in range(0, len(data), MiB):
        # Of all bytes, only `[` and `{` are `{` once this bit is set.
        count += int(np.count_nonzero(codes[start : start + MiB] | 0x20 == ord("{")))
        if (count - _ANY_CONTAINERS) * MIN_CONTAINER > start + MiB:
            raise source.error(
                f"its JSON passes the limit of one object or array for every {MIN_CONTAINER} bytes"
            )


def _repair(data: bytes) -> tuple[bytes, int]:
    """Profilers print names and numbers as they are, whether JSON allows them or not."""
    mark = "\N{REPLACEMENT CHARACTER}".encode()
    valid = data if data.isascii() else data.decode(errors="replace").encode()
    undecodable = valid.count(mark) - data.count(mark)
    valid, numbers = _NOT_A_NUMBER.subn(b"null", valid)
    valid, controls = _CONTROL.subn(b" ", valid)
    names = 0

    def escape(match: re.Match[bytes]) -> bytes:
        nonlocal names
        try:
            msgspec.json.decode(b'"%s"' % match[0])
        except msgspec.DecodeError:
            names += 1
            return msgspec.json.encode(match[0].decode())[1:-1]
        return match[0]

    valid = _UNESCAPED_NAME.sub(escape, valid)
    return valid, undecodable + numbers + controls + names

"""Numbers the call stacks of a snapshot, each distinct one once."""

from itertools import chain
from typing import Any

import msgspec

from jitalloc.errors import TraceError
from jitalloc.files.unpickle import Items
from jitalloc.formats.snapshot.records import records_of
from jitalloc.traces.origin import Frame, Stack

_PLAIN = {str, int, type(None)}
_NO_FRAME = {"filename": "??", "line": 0, "name": "??"}


class StackNumbers:
    """The stacks met so far. The snapshot must outlive this, which looks lists up by `id`."""

    def __init__(self, source: str) -> None:
        self._source = source
        self.stacks: list[Stack] = [()]
        self._by_fields: dict[tuple[Any, ...], int] = {(): 0}
        self._by_key: dict[object, int] = {}
        self._by_list: dict[int, int] = {}
        self._frames: dict[tuple[Any, ...], Frame] = {}

    def number(self, frames: Any) -> int:
        """The number of a `frames` value: a list, undecoded JSON or None."""
        number = self._by_list.get(id(frames))
        if number is None:
            number = self._by_key.get(key := _key_of(frames))
            if number is None:
                number = self._by_key[key] = self._add(self._fields(frames))
            self._by_list[id(frames)] = number
        return number

    def _add(self, fields: tuple[Any, ...]) -> int:
        number = self._by_fields.setdefault(fields, len(self.stacks))
        if number == len(self.stacks):
            for file, line, name in set(fields).difference(self._frames):
                known_line = line if isinstance(line, int) and 0 <= line < 2**31 else 0
                self._frames[file, line, name] = Frame(_text(file), known_line, _text(name))
            self.stacks.append(tuple(map(self._frames.__getitem__, fields)))
        return number

    def _fields(self, frames: Any) -> tuple[Any, ...]:
        try:
            if isinstance(frames, msgspec.Raw):
                frames = msgspec.json.decode(frames)
            table = records_of(frames or (), str)
            columns = [table.values(*field) for field in _NO_FRAME.items()]
            if set(map(type, chain(*columns))) <= _PLAIN:
                return tuple(zip(*columns, strict=True))
        except (TypeError, TraceError, ValueError, RecursionError, msgspec.DecodeError):
            pass
        raise TraceError(f"{self._source}: frames must be a list of filename, line and name")


def _key_of(frames: Any) -> object:
    """Equal only for equal stacks, and found without reading a frame."""
    if isinstance(frames, Items):
        return "run", frames.run
    if isinstance(frames, list | tuple):  # PyTorch makes each distinct frame once
        return tuple(map(id, frames))
    return bytes(frames) if isinstance(frames, msgspec.Raw) else id(frames)


def _text(value: object) -> str:
    """Text that can be written anywhere, as a pickle's lone surrogates cannot."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else "??"

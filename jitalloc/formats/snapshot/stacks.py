"""Numbers the call stacks of a snapshot, each distinct one once."""

from collections.abc import Iterable
from itertools import chain
from operator import itemgetter
from typing import Any

import msgspec

from jitalloc.errors import TraceError
from jitalloc.traces.origin import Frame, Stack

_FIELDS = itemgetter(*Frame._fields)
_PLAIN = {str, int, type(None)}
_DEEP, _WIDE = 1024, 16
"""Stacks with more frames, or frames with more keys, are never predicted."""
_NO_GUESS = (None, 0)
_NO_FRAME = {"filename": "??", "line": 0, "name": "??"}


class StackNumbers:
    """The stacks met so far. The snapshot must outlive this, which looks lists up by `id`."""

    def __init__(self, source: str) -> None:
        self._source = source
        self.stacks: list[Stack] = [()]
        self._by_fields: dict[tuple[Any, ...], int] = {(): 0}
        self._by_key: dict[object, int] = {}
        self._by_list: dict[int, int] = {}
        self._flat: dict[int, Any] = {}
        self._frames: dict[tuple[Any, ...], Frame] = {}

    def numbers(self, many: Iterable[Any]) -> list[int]:
        """The number of each, quickly if they come in the order in which a program ran.

        Programs loop, so a stack is first compared with the one that last came after the same
        stack. Lists of the very same frames compare without a look at any frame.
        """
        found, number = [], 0
        came_after: dict[int, tuple[Any, int]] = {}
        for frames in many:
            if type(frames) is list and len(frames) < _DEEP:
                context = number * _DEEP + len(frames)
                guess, number = came_after.get(context, _NO_GUESS)
                if guess != frames:
                    number = self.number(frames)
                    came_after[context] = self._comparable(number, frames), number
            else:
                number = self.number(frames)
            found.append(number)
        return found

    def _comparable(self, number: int, frames: list[Any]) -> Any:
        """Frames to compare others with. Nested values could make a comparison endless."""
        if number not in self._flat:
            narrow = max(map(len, frames), default=0) <= _WIDE
            values = chain.from_iterable(frame.values() for frame in frames)
            self._flat[number] = frames if narrow and set(map(type, values)) <= _PLAIN else None
        return self._flat[number]

    def number(self, frames: Any) -> int:
        """The number of a `frames` value: a list, undecoded JSON or None."""
        number = self._by_list.get(id(frames))
        if number is None:
            # A pickle shares equal frames, so their identities tell a stack without reading them.
            if isinstance(frames, list | tuple):
                key: object = tuple(map(id, frames))
            else:
                key = bytes(frames) if isinstance(frames, msgspec.Raw) else id(frames)
            number = self._by_key.get(key)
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
            try:
                fields = tuple(map(_FIELDS, frames or ()))
            except KeyError:
                fields = tuple(
                    tuple(frame.get(*field) for field in _NO_FRAME.items()) for frame in frames
                )
            if set(map(type, chain.from_iterable(fields))) <= _PLAIN:
                return fields
        except (TypeError, AttributeError, ValueError, RecursionError, msgspec.DecodeError):
            pass
        raise TraceError(f"{self._source}: frames must be a list of filename, line and name")


def _text(value: object) -> str:
    """Text that can be written anywhere, as a pickle's lone surrogates cannot."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else "??"

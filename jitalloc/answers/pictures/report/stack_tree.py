"""The page's one table of stacks, which every device or rank points into."""

import json
from typing import Any

import numpy as np

from jitalloc.answers.facts import OLDER
from jitalloc.answers.pictures.blockmap import shortened
from jitalloc.traces.origin import Frame, Stack
from jitalloc.traces.stacks import blame, frame_text, is_own, python_frames

NO_STACK, LEFT_OUT, OLD_WITHOUT_STACK = range(3)
_NATIVE, _LIBRARY, _OWN = range(3)
_NO_CALL = -1

_BYTES = 1_500_000
_STACK_BYTES, _CALL_BYTES = 64, 16
"""What the page spends at most on a stack and on a call, apart from their text."""
_DEEPEST = 500


def encoded(data: Any) -> str:
    """JSON in which nothing can end a script element or open a comment. Arrays become lists."""
    text = json.dumps(data, separators=(",", ":"), default=np.ndarray.tolist)
    return text.replace("<", "\\u003c")


class StackTree:
    """Each stack has a source line and an innermost call. Stacks share their outer calls."""

    def __init__(self, traces: int) -> None:
        self._room, self._traces_left = _BYTES, traces
        self._sources = {"": NO_STACK, "(source line left out)": LEFT_OUT, OLDER: OLD_WITHOUT_STACK}
        self._source = list(self._sources.values())
        self._call = [_NO_CALL] * len(self._source)
        self._numbers: dict[Stack, int] = {(): NO_STACK}
        self._calls: dict[tuple[int, int], int] = {}
        """By the caller and the frame."""
        self._frames: dict[Frame, int] = {}
        self._texts: list[str] = []

    def add(self, stacks: tuple[Stack, ...], wanted: np.ndarray) -> np.ndarray:
        """Take in a trace's stacks, those `wanted` first, and return the page's number of each.

        Source lines may fill half of the trace's share of the room, and frames the rest.
        """
        share = self._room // self._traces_left
        kept, self._traces_left = self._room - share, self._traces_left - 1
        numbers, taken = np.full(len(stacks), LEFT_OUT), []
        numbers[0] = NO_STACK
        for index in dict.fromkeys([*wanted.tolist(), *range(len(stacks))]):
            if self._room <= kept + share // 2:
                break
            numbers[index] = self._number(stacks[index])
            taken.append(index)
        for index in taken:
            if self._call[numbers[index]] == _NO_CALL:
                self._call[numbers[index]] = self._innermost(stacks[index], kept)
        return numbers

    def _number(self, stack: Stack) -> int:
        number = self._numbers.setdefault(stack, len(self._source))
        if number == len(self._source):
            line = shortened(blame(stack))
            self._room -= _STACK_BYTES + (0 if line in self._sources else len(encoded(line)))
            self._source.append(self._sources.setdefault(line, len(self._sources)))
            self._call.append(_NO_CALL)
        return number

    def _innermost(self, stack: Stack, kept: int) -> int:
        """A stack's innermost call; none if its frames would use the room that must be `kept`."""
        if len(stack) > _DEEPEST:
            gap = Frame("", 0, f"… {len(stack) - _DEEPEST:,} more frames")
            stack = (*stack[: _DEEPEST // 2], gap, *stack[-_DEEPEST // 2 :])
        call = _NO_CALL
        for frame in reversed(stack):
            if (call, self._frames.get(frame)) not in self._calls:
                if self._room <= kept:
                    return _NO_CALL
                self._add_call(call, frame)
            call = self._calls[call, self._frames[frame]]
        return call

    def _add_call(self, caller: int, frame: Frame) -> None:
        if frame not in self._frames:
            self._frames[frame] = len(self._texts)
            self._texts.append(shortened(frame_text(frame, short=True)))
            self._room -= len(encoded(self._texts[-1]))
        self._calls[caller, self._frames[frame]] = len(self._calls)
        self._room -= _CALL_BYTES

    def data(self) -> dict[str, Any]:
        return {
            "sources": list(self._sources),
            "source": self._source,
            "call": self._call,
            "caller": [caller for caller, _ in self._calls],
            "frame": [frame for _, frame in self._calls],
            "frames": self._texts,
            "kinds": [_kind(frame) for frame in self._frames],
        }


def _kind(frame: Frame) -> int:
    if not python_frames((frame,)):
        return _NATIVE
    return _OWN if is_own(frame) else _LIBRARY

"""Follows a pickle's opcodes, checks each, and writes its values to a *tape* of 64-bit words.

Python's unpickler is not safe even without classes: ten bytes can make it clear a memo of 64 GiB,
and a nested tuple as a key can overflow the C stack. Its objects also take several times the tape.

A *cell* is one value: its kind in the low bits, and above them an integer or a place on the tape.
A *run* on the tape is a count, a link and that many words.

- Text and the other *atoms* are a run of their bytes, whose link is their length.
- A container is one word: the place of the run that was added to it last, or 0. Each run links
  to the one before. That of a dictionary starts with the place of a run of its keys.

Equal runs are mostly stored once, so a call stack takes its room only the first time.
"""

import pickle
from typing import IO

import numpy as np

from jitalloc.compiled.jit import entry, inlined, kernel, out_of_line, rarely
from jitalloc.compiled.struct import Column, Counter, Struct, pointer_as
from jitalloc.errors import TraceError
from jitalloc.files.source import NotATrace
from jitalloc.units import MiB, format_size

MAX_VALUE = 64 * MiB
"""The longest text or number."""
MAX_RUN = 1_000_000
"""The most values in a row without a new dictionary. A snapshot's longest run is a call stack."""
MIN_CONTAINER = 4
"""The fewest bytes for each container, past the first `MAX_RUN`. A snapshot has over ten."""

MARK, INTEGER, TEXT, CONSTANT, NUMBER, LIST, TUPLE, DICT = range(8)
"""A cell's kind. A constant is None, a bool or bytes. A number is a float or a huge integer.
Those two keep their opcode in their bytes."""
KIND_BITS, KIND = 3, 7
COUNT, LINK, WORDS = range(3)
"""Where the parts of a run are."""

_UNKNOWN, _CODE, _PROTO, _FRAME, _STOP, _APPEND, _SET, _MEMOIZE, _PUT, _GET = range(8, 18)
"""What an opcode does, unless it makes a cell of some kind."""
_MARKED = -1
# For each opcode: what it does, the bytes of its argument, whether that argument is the length of
# data that follows, and how many values it takes from the stack.
_DOES, _WIDTH, _IS_LENGTH, _TAKES = range(4)
_OPCODES = np.tile([_UNKNOWN, 0, 0, 0], (256, 1))
for _names, _row in {
    "GLOBAL STACK_GLOBAL INST OBJ NEWOBJ NEWOBJ_EX REDUCE BUILD": (_CODE, 0, 0, 0),
    "EXT1 EXT2 EXT4 PERSID BINPERSID": (_CODE, 0, 0, 0),
    "PROTO": (_PROTO, 1, 0, 0),
    "FRAME": (_FRAME, 8, 0, 0),
    "STOP": (_STOP, 0, 0, 0),
    "MARK": (MARK, 0, 0, 0),
    "BININT1": (INTEGER, 1, 0, 0),
    "BININT2": (INTEGER, 2, 0, 0),
    "BININT": (INTEGER, 4, 0, 0),
    "LONG1": (INTEGER, 1, 1, 0),
    "SHORT_BINUNICODE": (TEXT, 1, 1, 0),
    "BINUNICODE": (TEXT, 4, 1, 0),
    "BINUNICODE8": (TEXT, 8, 1, 0),
    "NONE NEWTRUE NEWFALSE": (CONSTANT, 0, 0, 0),
    "SHORT_BINBYTES": (CONSTANT, 1, 1, 0),
    "BINBYTES": (CONSTANT, 4, 1, 0),
    "BINBYTES8": (CONSTANT, 8, 1, 0),
    "BINFLOAT": (NUMBER, 8, 0, 0),
    "LONG4": (NUMBER, 4, 1, 0),
    "EMPTY_LIST": (LIST, 0, 0, 0),
    "EMPTY_DICT": (DICT, 0, 0, 0),
    "EMPTY_TUPLE": (TUPLE, 0, 0, 0),
    "TUPLE1": (TUPLE, 0, 0, 1),
    "TUPLE2": (TUPLE, 0, 0, 2),
    "TUPLE3": (TUPLE, 0, 0, 3),
    "TUPLE": (TUPLE, 0, 0, _MARKED),
    "APPEND": (_APPEND, 0, 0, 1),
    "APPENDS": (_APPEND, 0, 0, _MARKED),
    "SETITEM": (_SET, 0, 0, 2),
    "SETITEMS": (_SET, 0, 0, _MARKED),
    "MEMOIZE": (_MEMOIZE, 0, 0, 0),
    "BINPUT": (_PUT, 1, 0, 0),
    "LONG_BINPUT": (_PUT, 4, 0, 0),
    "BINGET": (_GET, 1, 0, 0),
    "LONG_BINGET": (_GET, 4, 0, 0),
}.items():
    for _name in _names.split():
        _OPCODES[getattr(pickle, _name)[0]] = _row

_MORE, _DONE, _NAMES_CODE, _NOT_PLAIN, _CORRUPT, _TOO_LONG, _BAD_KEY, _REPEATS, _DENSE = range(9)
_PROBLEMS = {
    _MORE: "the pickle is cut short",
    _NAMES_CODE: "the pickle names a class or function, which a snapshot never does",
    _NOT_PLAIN: "the pickle is damaged, or holds more than lists, dictionaries, text and numbers",
    _CORRUPT: "the pickle is damaged",
    _TOO_LONG: f"the pickle claims a value longer than the limit of {format_size(MAX_VALUE)}",
    _BAD_KEY: "the pickle has a key that is neither text nor a small number",
    _REPEATS: f"the pickle repeats more than the limit of {MAX_RUN:,} values in a row",
    _DENSE: f"the pickle passes the limit of one container for every {MIN_CONTAINER} bytes",
}

_PART = MiB // 4
_WORDS_AN_OPCODE = 5
"""The most tape that an opcode takes, apart from its own data and the cells on the stack."""
_SMALL_BYTES = 7
"""The longest integer that fits into a cell."""
_KNOWN_BITS, _PROBES = 18, 4
_MIX = np.uint64(0x2545F4914F6CDD1D)


class _Scan(Struct):
    data = Column("data", np.uint8)
    tape = Column("tape", np.int64)
    stack = Column("stack", np.int64)
    memo = Column("memo", np.int64)
    known = Column("known", np.int64)  # the places of some runs, by their hash
    length = Counter()
    offset = Counter()  # of `data` in the pickle
    at = Counter()
    used = Counter()  # words of the tape
    depth = Counter()
    memos = Counter()
    frame_end = Counter()
    in_a_row = Counter()
    containers = Counter()


_SCAN = _Scan.numba_type


def scan(stream: IO[bytes], source: str) -> tuple[np.ndarray, int]:
    """The tape of a pickle of protocol 2 to 5, and its outermost cell. It takes linear time.

    Raises `TraceError`, naming the byte, as soon as the stream shows anything but plain data.
    """
    state, data, verdict = _Scan(known=1 << _KNOWN_BITS), bytearray(), _MORE
    state.used = WORDS  # an empty run, at which every container starts
    columns = {name: np.zeros(0, np.int64) for name in ("tape", "stack", "memo")}
    while verdict == _MORE and (part := stream.read(_PART)):
        data += part
        opcodes = len(part) + 1  # what was left over is a part of one
        tape = state.used + state.depth + len(data) // 8 + _WORDS_AN_OPCODE * opcodes
        lengths = tape, state.depth + opcodes, state.memos + opcodes
        for (name, column), length in zip(columns.items(), lengths, strict=True):
            if length > len(column):
                column.resize(length + length // 32, refcheck=False)  # in place, if it can be
                setattr(state, name, column)
        state.data, state.length, state.at = np.frombuffer(data, np.uint8), len(data), 0
        verdict = _follow.direct(1)(state.pointer)
        state.data, state.offset = np.zeros(0, np.uint8), state.offset + state.at
        del data[: state.at]
    if verdict != _DONE:
        kind = NotATrace if verdict == _NAMES_CODE else TraceError
        raise kind(f"{source}, byte {state.offset}: {_PROBLEMS[verdict]}")
    return columns["tape"], int(state.stack[state.depth - 1])


@inlined
def _number(state: _Scan, start: int, end: int) -> int:
    """At most eight bytes, the least significant first."""
    number = 0
    for at in range(start, end):
        number |= state.data[at] << 8 * (at - start)
    return number


@kernel
def _close(state: _Scan, count: int, link: int, may_repeat: bool) -> int:
    """Make a run of the words that have been written past the tape's end, or find an equal one."""
    out_of_line()
    tape, run, size = state.tape, state.used, WORDS + count
    tape[run + COUNT], tape[run + LINK] = count, link
    if may_repeat:
        mixed = np.uint64(0)
        for at in range(size):
            mixed += np.uint64(tape[run + at]) * (_MIX + np.uint64(2 * at))
        first = np.int64((mixed ^ mixed >> np.uint64(32)) * _MIX >> np.uint64(64 - _KNOWN_BITS))
        for probe in range(_PROBES):
            other, at = state.known[first ^ probe], 0
            while other and at < size and tape[other + at] == tape[run + at]:
                at += 1
            if at == size:
                return other
            if other == 0 or probe == _PROBES - 1:
                state.known[first ^ probe] = run
                break
    state.used += size
    return run


@kernel
def _atom(state: _Scan, start: int, end: int) -> int:
    count = (end - start + 7) >> 3
    for word in range(count):
        at = start + 8 * word
        state.tape[state.used + WORDS + word] = _number(state, at, min(at + 8, end))
    return _close(state, count, end - start, True)


@kernel
def _add(state: _Scan, container: int, first: int, end: int) -> int:
    """Give a container some cells of the stack. Return the verdict."""
    tape, stack, place = state.tape, state.stack, container >> KIND_BITS
    is_dict, count = container & KIND == DICT, end - first
    if not is_dict:
        for at in range(count):
            tape[state.used + WORDS + at] = stack[first + at]
        tape[place] = _close(state, count, tape[place], tape[place] == 0)
        return _MORE
    for at in range(count >> 1):
        key = tape[state.used + WORDS + at] = stack[first + 2 * at]
        is_small = key & KIND == INTEGER and -(2**31) <= key >> KIND_BITS < 2**31
        if rarely(key & KIND != TEXT) and key & KIND != CONSTANT and not is_small:
            return _BAD_KEY
    keys = _close(state, count >> 1, 0, True)
    tape[state.used + WORDS] = keys
    for at in range(count >> 1):
        tape[state.used + WORDS + 1 + at] = stack[first + 2 * at + 1]
    tape[place] = _close(state, 1 + (count >> 1), tape[place], False)
    return _CORRUPT if count & 1 else _MORE


@inlined
def _new(state: _Scan, kind: int) -> int:
    state.tape[state.used] = 0
    state.used += 1
    state.containers += 1
    return (state.used - 1) << KIND_BITS | kind


@inlined
def _gather(state: _Scan, does: int, takes: int) -> int:
    """Take an opcode's values from the stack into their container. Return the verdict."""
    stack, first, end = state.stack, state.depth, state.depth
    while first > 0 and stack[first - 1] != MARK and end - first != takes:
        first -= 1
    if first == 0 if takes == _MARKED else end - first != takes:
        return _CORRUPT
    state.depth = first - (takes == _MARKED)
    container = _new(state, TUPLE) if does == TUPLE else stack[state.depth - 1] * (state.depth > 0)
    if does != TUPLE and container & KIND != (LIST if does == _APPEND else DICT):
        return _CORRUPT
    verdict = _add(state, container, first, end) if first < end else _MORE
    if does == TUPLE:
        stack[state.depth] = container
        state.depth += 1
    return verdict


@entry
def _follow(pointer: int) -> int:
    """Go through the whole opcodes in `data`, and return the verdict."""
    state, verdict = pointer_as(pointer, _SCAN), _MORE
    while verdict == _MORE and state.at < state.length:
        at, depth, opcode = state.at, state.depth, state.data[state.at]
        does = _OPCODES[opcode, _DOES]
        start = end = at + 1 + _OPCODES[opcode, _WIDTH]
        if end > state.length:
            break
        argument = _number(state, at + 1, end)
        if _OPCODES[opcode, _IS_LENGTH]:
            if not 0 <= argument <= MAX_VALUE:
                return _TOO_LONG
            end += argument
            if end > state.length:
                break

        cell, has_top = -1, depth > 0 and state.stack[depth - 1] != MARK
        if rarely(at < state.frame_end - state.offset < end):  # Python would drop a part of it
            verdict = _CORRUPT
        elif does == _GET and argument < state.memos:
            cell = state.memo[argument]
        elif has_top and (does == _MEMOIZE or (does == _PUT and argument == state.memos)):
            state.memo[state.memos] = state.stack[depth - 1]
            state.memos += 1
            state.in_a_row += 1
        elif does == INTEGER and end - start <= _SMALL_BYTES:
            first = start if _OPCODES[opcode, _IS_LENGTH] else at + 1
            number, is_signed = _number(state, first, end), first == start or end - first == 4
            if is_signed and first < end and state.data[end - 1] > 127:
                number -= 1 << 8 * (end - first)
            cell = number << KIND_BITS | INTEGER
        elif does == MARK:
            cell = MARK
        elif does <= NUMBER:
            kind = NUMBER if does == INTEGER else does
            cell = _atom(state, start if does == TEXT else at, end) << KIND_BITS | kind
        elif does in (LIST, DICT):
            cell = _new(state, does)
            state.in_a_row *= does == LIST
        elif does in (TUPLE, _APPEND, _SET):
            verdict = _gather(state, does, _OPCODES[opcode, _TAKES])
        elif does == _FRAME and at >= state.frame_end - state.offset:
            state.frame_end = state.offset + end + argument
            verdict = _MORE if 0 <= argument <= MAX_VALUE else _TOO_LONG
        elif does == _STOP and has_top and end >= state.frame_end - state.offset:
            verdict = _DONE
        elif does != _PROTO or argument > pickle.HIGHEST_PROTOCOL:
            verdict = _NAMES_CODE if does == _CODE else _NOT_PLAIN if does == _UNKNOWN else _CORRUPT

        if cell != -1:
            state.stack[depth] = cell
            state.depth += 1
            state.in_a_row += 1
        if rarely(state.in_a_row > MAX_RUN):
            verdict = _REPEATS
        elif rarely((state.containers - MAX_RUN) * MIN_CONTAINER > state.offset + at):
            verdict = _DENSE
        state.at = end if verdict == _MORE else at
    return verdict

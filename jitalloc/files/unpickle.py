"""Loads a pickle of plain data, and no other.

An unpickler that refuses every class is not enough. Ten bytes can make it clear a memo of 64 GiB,
and a nested tuple as a key can overflow the C stack or take years to hash. So the opcodes are
checked as they arrive, and Python's unpickler sees only a pickle that has passed.
"""

import io
import pickle
from typing import IO, Any, NoReturn

import numpy as np

from jitalloc.compiled.jit import entry, inlined
from jitalloc.errors import TraceError
from jitalloc.files.source import NotATrace
from jitalloc.units import MiB, format_size

MAX_VALUE = 64 * MiB
"""The longest text or number."""
MAX_RUN = 1_000_000
"""The most values in a row without a new dictionary. A snapshot's longest run is a call stack."""
MIN_CONTAINER = 4
"""The fewest bytes for each container, past the first `MAX_RUN`. A snapshot has over ten."""

(
    _UNKNOWN, _CODE, _SKIP, _FRAME, _STOP, _MARK, _KEY, _NUMBER, _LIST, _DICT, _TUPLE, _APPEND,
    _SET, _MEMOIZE, _PUT, _GET,
) = range(16)  # fmt: skip
_MARKED = -1

# For each opcode: what it does, the bytes of its argument, whether that argument is the length of
# data that follows, and how many values it takes from the stack.
_DOES, _WIDTH, _IS_LENGTH, _TAKES = range(4)
_OPCODES = np.zeros((256, 4), np.int64)
for _names, _row in {
    "GLOBAL STACK_GLOBAL INST OBJ NEWOBJ NEWOBJ_EX REDUCE BUILD": (_CODE, 0, 0, 0),
    "EXT1 EXT2 EXT4 PERSID BINPERSID": (_CODE, 0, 0, 0),
    "PROTO": (_SKIP, 1, 0, 0),
    "FRAME": (_FRAME, 8, 0, 0),
    "STOP": (_STOP, 0, 0, 0),
    "MARK": (_MARK, 0, 0, 0),
    "NONE NEWTRUE NEWFALSE": (_KEY, 0, 0, 0),
    "BININT1": (_KEY, 1, 0, 0),
    "BININT2": (_KEY, 2, 0, 0),
    "BININT": (_KEY, 4, 0, 0),
    "SHORT_BINUNICODE SHORT_BINBYTES": (_KEY, 1, 1, 0),
    "BINUNICODE BINBYTES": (_KEY, 4, 1, 0),
    "BINUNICODE8 BINBYTES8": (_KEY, 8, 1, 0),
    "BINFLOAT": (_NUMBER, 8, 0, 0),
    "LONG1": (_NUMBER, 1, 1, 0),
    "LONG4": (_NUMBER, 4, 1, 0),
    "EMPTY_LIST EMPTY_TUPLE": (_LIST, 0, 0, 0),
    "EMPTY_DICT": (_DICT, 0, 0, 0),
    "TUPLE1": (_TUPLE, 0, 0, 1),
    "TUPLE2": (_TUPLE, 0, 0, 2),
    "TUPLE3": (_TUPLE, 0, 0, 3),
    "TUPLE": (_TUPLE, 0, 0, _MARKED),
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
_AT, _DEPTH, _MEMOS, _FRAME_END, _RUN, _CONTAINERS = range(6)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(_PROBLEMS[_NAMES_CODE])


def load_plain(stream: IO[bytes], source: str) -> Any:
    """The data in a pickle of protocol 2 to 5, in time and memory proportional to its length.

    Raises `TraceError`, naming the byte, as soon as the stream shows anything else.
    """
    held = io.BytesIO()
    state = np.zeros(6, np.int64)
    stack, memo = np.zeros(0, np.uint8), np.zeros(0, np.uint8)
    verdict = _MORE
    while verdict == _MORE and (part := stream.read(MiB)):
        held.write(part)
        stack = _with_room(stack, state[_DEPTH] + len(part) + 1)
        memo = _with_room(memo, state[_MEMOS] + len(part) + 1)
        verdict = _check(np.frombuffer(held.getvalue(), np.uint8), state, stack, memo)
    if verdict != _DONE:
        kind = NotATrace if verdict == _NAMES_CODE else TraceError
        raise kind(f"{source}, byte {state[_AT]}: {_PROBLEMS[verdict]}")
    held.seek(0)
    try:
        return _PlainUnpickler(io.BufferedReader(held, MiB)).load()
    except MemoryError:
        raise
    except Exception as error:  # the unpickler passes on whatever a misplaced opcode raises
        raise TraceError(f"{source}: the pickle is damaged ({error})") from None


def _with_room(array: np.ndarray, length: int) -> np.ndarray:
    return array if len(array) >= length else np.append(array, np.zeros(length, array.dtype))


@inlined
def _operands(stack: np.ndarray, depth: int, takes: int) -> int:
    """Where an opcode's values begin on the stack; negative if they are not there."""
    first = depth
    while first > 0 and stack[first - 1] != _MARK and depth - first != takes:
        first -= 1
    are_there = first > 0 if takes == _MARKED else depth - first == takes
    return first if are_there else -1


@entry
def _check(data: np.ndarray, state: np.ndarray, stack: np.ndarray, memo: np.ndarray) -> int:
    """Follow the opcodes from where the last call stopped, keeping only each value's kind."""
    at, depth, memos = state[_AT], state[_DEPTH], state[_MEMOS]
    frame_end, run, containers = state[_FRAME_END], state[_RUN], state[_CONTAINERS]
    verdict = _MORE
    while at < len(data):
        opcode = data[at]
        does, end = _OPCODES[opcode, _DOES], at + 1 + _OPCODES[opcode, _WIDTH]
        if end > len(data):
            break
        argument: Any = 0
        for byte in range(end - 1, at, -1):
            argument = argument << 8 | np.int64(data[byte])
        if _OPCODES[opcode, _IS_LENGTH]:
            if not 0 <= argument <= MAX_VALUE:
                verdict = _TOO_LONG
                break
            end += argument
            if end > len(data):
                break

        # The unpickler drops the rest of a frame that an opcode overruns, and would then see
        # opcodes other than those that were checked.
        if at < frame_end < end:
            verdict = _CORRUPT
        elif does == _GET and argument < memos:
            stack[depth] = memo[argument]
            depth, run = depth + 1, run + 1
        elif _MARK <= does <= _DICT:
            stack[depth] = does
            depth, run = depth + 1, 0 if does == _DICT else run + 1
            containers += does >= _LIST
        elif depth and (does == _MEMOIZE or (does == _PUT and argument == memos)):
            memo[memos] = stack[depth - 1]
            memos, run = memos + 1, run + 1
        elif _TUPLE <= does <= _SET:
            takes = _OPCODES[opcode, _TAKES]
            first = _operands(stack, depth, takes)
            if first < 0:
                verdict = _CORRUPT
                break
            if does == _SET:
                for key in range(first, depth, 2):
                    verdict = verdict if stack[key] == _KEY else _BAD_KEY
            depth = first - 1 if takes == _MARKED else first
            if does == _TUPLE:
                stack[depth] = does
                depth, containers = depth + 1, containers + 1
        elif does == _FRAME and at >= frame_end:
            frame_end = end + argument
            verdict = _MORE if 0 <= argument <= MAX_VALUE else _TOO_LONG
        elif does == _STOP:
            verdict = _DONE
        elif does != _SKIP:
            verdict = _NAMES_CODE if does == _CODE else _NOT_PLAIN if does == _UNKNOWN else _CORRUPT

        if run > MAX_RUN:
            verdict = _REPEATS
        elif (containers - MAX_RUN) * MIN_CONTAINER > at:
            verdict = _DENSE
        if verdict != _MORE:
            break
        at = end
    state[_AT], state[_DEPTH], state[_MEMOS] = at, depth, memos
    state[_FRAME_END], state[_RUN], state[_CONTAINERS] = frame_end, run, containers
    return verdict

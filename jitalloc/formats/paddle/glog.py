"""What the readers of Paddle's allocator logs share: glog's lines, and requests by thread."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jitalloc.files.source import Source
from jitalloc.formats.ledger import BROKEN_LINES, COUNT, Ledger, PoolLedger, pointer
from jitalloc.traces.tables.owners import device_name

Message = tuple[str, str, list[int]]
"""The thread, the kind of message and its numbers."""

_POINTER = r"(0[xX][0-9a-fA-F]{1,15}\b|0\b)"
_FAILED_ON = r"Out of memory error on GPU (\d{1,4})\b"


def _pattern(message: str) -> re.Pattern[str]:
    spaced = re.escape(message).replace(r"\ ", r"\s+")
    return re.compile(spaced.replace(r"\{N\}", COUNT).replace(r"\{P\}", _POINTER))


class Messages:
    """The messages that one of Paddle's source files prints.

    In each of `messages`, `{N}` stands for a count and `{P}` for a pointer. Each of `places`
    is a pattern for a message of another source file. Its one group is this allocator's device.
    """

    def __init__(self, file: str, messages: Mapping[str, str], places: Sequence[str] = ()) -> None:
        self._place = re.compile("|".join([_FAILED_ON, *places]))
        self.module = file.partition(".")[0]
        self._prefix = re.compile(rf"{re.escape(file)}(?<!\w{re.escape(file)}):\d{{1,9}}\]\s+")
        self._mark = re.compile(self._prefix.pattern.encode())
        self._messages = {kind: _pattern(text) for kind, text in messages.items()}
        self._openings = tuple(text.partition("{")[0] for text in messages.values())

    def is_in(self, source: Source) -> bool:
        return source.search(self._mark.search)

    def messages(self, ledger: Ledger, devices: set[str]) -> Iterator[Message]:
        """The known messages. A last line that is the start of one is counted in the ledger.

        The allocator's own lines name no device. Those that other lines name go into `devices`.
        """
        for number, line in ledger.source.lines():
            prefix = self._prefix.search(line)
            if not prefix:
                if place := self._place.search(line):
                    devices.add(device_name(place[place.lastindex or 0]))
                continue
            for kind, message in self._messages.items():
                if match := message.match(line, prefix.end()):
                    before = line[max(0, prefix.start() - 200) : prefix.start()]
                    thread = re.findall(r"\s(\d+)\s", before)
                    numbers = [pointer(n) if "x" in n.lower() else int(n) for n in match.groups()]
                    ledger.line = number
                    yield thread[-1] if thread else "", kind, numbers
                    break
            else:
                if not line.endswith("\n") and line.startswith(self._openings, prefix.end()):
                    ledger.repairs[BROKEN_LINES] += 1


class Request(NamedTuple):
    size: int
    rounded: int


class Requests:
    """The request that each thread has open. One that ends without a success has failed."""

    def __init__(self, ledger: PoolLedger) -> None:
        self._ledger = ledger
        self.open: dict[str, Request] = {}
        self.failed_beside_idle = False
        """Whether a request failed while an idle segment was kept."""

    def begin(self, thread: str, size: int, rounded: int) -> None:
        self.fail(thread)
        self.open[thread] = Request(size, rounded)

    def succeed(self, thread: str, address: int) -> None:
        if thread in self.open:
            self._ledger.alloc(address, self.open.pop(thread).size)
        else:
            self._ledger.repairs[BROKEN_LINES] += 1

    def fail(self, thread: str) -> None:
        if thread in self.open:
            self.failed_beside_idle |= bool(self._ledger.idle)
            self._ledger.fail(self.open.pop(thread).size)

    def finish(self, log: Messages, allocators: int) -> None:
        ledger = self._ledger
        if self.open:
            ledger.notes.append("The log ends within a request, which is taken to have failed.")
        for thread in list(self.open):
            self.fail(thread)
        if not ledger.requested:
            raise ledger.source.error(
                f"this Paddle log shows no allocation; record it with GLOG_vmodule={log.module}=10"
            )
        if allocators > 1:
            ledger.missing = f"which of its {allocators} allocators served each request"

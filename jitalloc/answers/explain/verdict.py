"""Puts an account of memory into plain words."""

from typing import NamedTuple

from jitalloc.answers.explain.account import Account, Pin
from jitalloc.units import format_size

LIVE_DATA, FRAGMENTATION, STREAMS = "live data", "fragmentation", "streams"
OUTSIDE, SETTING, IDLE = "outside", "setting", "idle"

_NEGLIGIBLE = 0.1
"""At a peak, overhead below this share of the reserved bytes is not worth chasing."""


class Verdict(NamedTuple):
    cause: str
    words: str


class Room(NamedTuple):
    """The memory that there was at a failure, as far as it is known."""

    limit: int | None
    """What the allocator let itself reserve."""
    capacity: int | None
    """What the system would give."""
    device: int | None
    """The size that the user gave, if the job runs in that but failed in the recording."""
    device_free: int | None
    """What the driver reported at a recorded failure."""
    enough: int
    """Free memory that would have sufficed for the segment that the request needs."""


class Judge:
    def __init__(self, account: Account, pins: list[Pin]) -> None:
        self._parts = parts = account.parts()
        self._pins, self._largest_free = pins, account.largest_free
        self._reserved = sum(parts.values())
        cached = account.bytes["other_pool"] + account.bytes["idle"]
        self._elsewhere = int(cached[account.elsewhere].sum())
        self._idle_here = int(account.bytes["idle"][~account.elsewhere].sum())
        self._free = parts["stranded"] + parts["other_pool"] + parts["idle"]

    def of_failure(self, request: int, room: Room) -> Verdict:
        live, wanted, limit = self._parts["live"], format_size(request), room.limit
        if limit is None:
            return Verdict(OUTSIDE, f"The system refused {wanted}, and the trace does not say why.")
        need, overhead = live + request, self._reserved - live
        if room.capacity is not None and limit < need <= room.capacity:
            return Verdict(
                SETTING,
                f"A setting is the cause. The allocator holds itself to {format_size(limit)} of "
                f"the {format_size(room.capacity)} available, and live data needs "
                f"{format_size(need)}: raise its memory fraction or total.",
            )
        taken = max((room.device or 0) - (room.capacity or limit), 0)
        outside = f"Other processes, the driver's context or libraries held {format_size(taken)}."
        if taken and (need > limit or taken > overhead):
            return Verdict(
                OUTSIDE,
                "Memory was taken outside the allocator. The job runs in "
                f"{format_size(room.device or 0)}, but could get only {format_size(limit)}. "
                + outside,
            )
        if need > limit:
            return Verdict(
                LIVE_DATA,
                f"Too much live data. {format_size(live)} is live and {wanted} more was asked for, "
                f"which is {format_size(need - limit)} more than the "
                f"{format_size(limit)} available. No allocator setting can help.",
            )
        spare = max(limit - self._reserved, 0)
        if room.device_free is not None and spare >= room.enough:
            return Verdict(
                OUTSIDE,
                f"The cause lies outside the allocator. {wanted} was refused although the device "
                f"still had {format_size(spare)} free: look for a memory fraction, or another "
                "process.",
            )
        fits = f"{wanted} would fit beside the {format_size(live)} of live data."
        also = f" {outside}" if taken else ""
        if self._by_streams() > overhead - self._by_streams():
            return Verdict(STREAMS, f"Streams. {fits} {self._about_streams()}{also}")
        if spare >= request and spare > overhead:
            return Verdict(
                SETTING,
                f"The segment size is the cause. {fits} But the allocator wants a segment of more "
                f"than the {format_size(spare)} that is left: tune finds a size that fits.{also}",
            )
        return Verdict(
            FRAGMENTATION,
            f"Fragmentation. {fits} {self._about_fragments()} The {format_size(spare)} not yet "
            f"reserved is too little for the segment that the allocator wants.{also}",
        )

    def of_peak(self) -> Verdict:
        live, held = self._parts["live"], format_size(self._reserved)
        overhead, share = (
            self._reserved - live,
            f"{format_size(live)} of the {held} reserved is live.",
        )
        if overhead <= _NEGLIGIBLE * self._reserved:
            return Verdict(LIVE_DATA, f"Live data. {share} The allocator wastes little here.")
        fragments = overhead - self._by_streams() - self._idle_here
        if self._by_streams() >= max(fragments, self._idle_here):
            return Verdict(STREAMS, f"Streams. {share} {self._about_streams()}")
        if fragments >= self._idle_here:
            return Verdict(FRAGMENTATION, f"Fragmentation. {share} {self._about_fragments()}")
        return Verdict(
            IDLE,
            f"Idle cache. {share} {format_size(self._parts['idle'])} is idle, so the peak reserved "
            "may be far more than the job needs: min_capacity gives that.",
        )

    def _by_streams(self) -> int:
        return self._elsewhere + self._parts["delayed"]

    def _about_streams(self) -> str:
        if self._parts["delayed"] >= self._elsewhere:
            return (
                f"{format_size(self._parts['delayed'])} is waiting on delayed frees: the program "
                "has let go of it, but another stream is still using it."
            )
        return (
            f"{format_size(self._elsewhere)} sits idle or cached in the pools of other streams or "
            f"in private pools, which cannot share it."
        )

    def _about_fragments(self) -> str:
        if self._parts["rounding"] > self._free:
            return f"Rounding and headers take {format_size(self._parts['rounding'])}."
        words = (
            f"{format_size(self._free)} is free, but the largest free block is "
            f"{format_size(self._largest_free)}."
        )
        if self._free == self._largest_free:
            words = f"Free memory is one block of {format_size(self._free)}."
        if self._pins and self._pins[0].pinned * 10 >= self._free:
            pin = self._pins[0]
            made = f"from {pin.source}" if pin.source else f"made at event {pin.event}"
            words += f" A block of {format_size(pin.size)} {made} pins {format_size(pin.pinned)}."
        return words

"""Decides the cause of a failure or of a peak, and puts it into words."""

from typing import NamedTuple

import numpy as np

from jitalloc.answers.explain.account import Account
from jitalloc.answers.explain.explanation import (
    FRAGMENTATION,
    IDLE,
    LIVE_DATA,
    OUTSIDE,
    PRIVATE_POOLS,
    SETTING,
    STREAMS,
    UNKNOWN_CAUSE,
    Verdict,
)
from jitalloc.answers.explain.parts import Pin
from jitalloc.policies.platform import Share
from jitalloc.replay.bound import Peak
from jitalloc.units import format_size

_NEGLIGIBLE = 0.1
"""At a peak, overhead below this share of the reserved bytes is not worth reducing."""


class Room(NamedTuple):
    """The memory that there was at a failure, as far as it is known."""

    limit: int | None
    """What the allocator could reserve."""
    capacity: int | None
    """What the system would give."""
    device: int | None
    """The size that the user gave, if the trace runs in that but failed in the recording."""
    device_free: int | None
    """What the device still had, if that was enough for the request."""
    refused_below: int | None
    """The allocator's own limit, if the system refused it at less."""
    share: Share | None
    """Set if `limit` is the framework's share of the device."""


class Overhead(NamedTuple):
    """The reserved bytes that are not live data, by what would have to change to get them back."""

    fragments: int
    streams: int
    private_pools: int
    never_used: int
    idle: int


class Judge:
    """Gives verdicts on one account."""

    def __init__(self, account: Account, pins: list[Pin]) -> None:
        self._parts = parts = account.parts()
        self._pins, self._largest_free = pins, account.largest_free
        self._reserved, self._live = sum(parts.values()), parts["live"]
        self._free = parts["stranded"] + parts["other_pool"] + parts["idle"]
        cached, here = account.bytes["other_pool"] + account.bytes["idle"], ~account.elsewhere
        private = account.moment.blocks["private_pool"]
        # A request in a private pool is as cut off from the default one as the other way round.
        across_pools = account.elsewhere & (private != private[here].max(initial=0))
        self._other_streams = int(cached[account.elsewhere & ~across_pools].sum())
        sizes = (
            self._other_streams + parts["delayed"],
            int(cached[across_pools].sum()),
            int(np.sum(account.never_used, where=here)),
            int(account.bytes["idle"][here].sum()),
        )
        self._overhead = Overhead(self._reserved - self._live - sum(sizes), *sizes)

    def of_failure(self, request: int, room: Room, held: Peak, live: Peak) -> Verdict:
        """`held` and `live` are the whole trace's peaks, without and with delayed frees."""
        if room.limit is None:
            reasons = f"The system refused {format_size(request)}, and the trace does not say why."
            return Verdict(OUTSIDE, "The cause lies outside the allocator.", reasons)
        need = max(self._live + request, held.size)
        taken = max((room.device or 0) - (room.capacity or room.limit), 0)
        verdict = self._of_limits(request, room, room.limit, need, taken)
        if verdict is None and need > room.limit:
            verdict = self._of_shortage(request, room, room.limit, held)
        if verdict is None:
            verdict = self._of_overhead(request, room.limit, live)
            if taken:
                verdict = verdict._replace(reasons=f"{verdict.reasons} {_outside(taken)}")
        return verdict

    def _of_limits(
        self, request: int, room: Room, limit: int, need: int, taken: int
    ) -> Verdict | None:
        """The verdict if the device had the memory, and the allocator did not get it."""
        held, needed = format_size(limit), format_size(need)
        if room.refused_below and need <= room.refused_below:
            return Verdict(
                OUTSIDE,
                "The driver refused.",
                f"Live data and the request need {needed}, under the allocator's limit of "
                f"{format_size(room.refused_below)}, but it was given only {held}. Another "
                "process or library may hold the rest of the device.",
            )
        if room.device_free is not None:
            return Verdict(
                SETTING,
                "A memory fraction is the likely limit.",
                f"{format_size(request)} was refused at {format_size(self._reserved)} reserved, "
                f"although the device still had {format_size(room.device_free)} free. A snapshot "
                "does not record a fraction that the program sets: look for one, and raise it.",
            )
        if room.capacity is not None and limit < need <= room.capacity:
            return Verdict(
                SETTING,
                "A setting is the cause.",
                f"The allocator holds itself to {held} of the {format_size(room.capacity)} "
                f"available, and live data needs {needed}: raise its memory fraction or total.",
            )
        if room.share and limit < need <= limit / room.share.default:
            reasons = f"Live data and the request need {needed}. {about_share(room.share, limit)}"
            return Verdict(SETTING, "The memory fraction is the limit.", reasons)
        if taken and (need > limit or taken > self._reserved - self._live):
            return Verdict(
                OUTSIDE,
                "Memory was taken outside the allocator.",
                f"The allocator could get only {held} of the {format_size(room.device or 0)}. "
                f"{_outside(taken)} With all of it the failed request is served, but the "
                "recording does not show what the rest of the job needs.",
            )
        return None

    def _of_shortage(self, request: int, room: Room, limit: int, held: Peak) -> Verdict:
        now, available = self._live + request, format_size(limit)
        if held.size > now:
            reasons = (
                f"Live data peaks at {format_size(held.size)}, which is "
                f"{format_size(held.size - limit)} more than the {available} available, so no "
                f"allocator or setting fits it. The first failure comes before that peak, when "
                f"{format_size(self._live)} is live and {format_size(request)} more is asked for."
            )
        else:
            reasons = (
                f"{format_size(self._live)} is live and {format_size(request)} more was asked "
                f"for, which is {format_size(now - limit)} more than the {available} available."
            )
            reasons += "" if room.share else " No allocator setting can help."
        if room.share:
            reasons += f" {about_share(room.share, limit)} Even all of that card is too little."
        return Verdict(LIVE_DATA, "Too much live data.", reasons)

    def _of_overhead(self, request: int, limit: int, live: Peak) -> Verdict:
        overhead, spare = self._overhead, max(limit - self._reserved, 0)
        fits = (
            f"{format_size(request)} would fit beside the {format_size(self._live)} of live data."
        )
        if live.size > limit:
            return Verdict(
                STREAMS,
                "Streams.",
                f"The program's own data fits. With what waits on delayed frees, which another "
                f"stream still uses, it peaks at {format_size(live.size)}, which is more than the "
                f"{format_size(limit)} available. No allocator setting can help.",
            )
        if 2 * (overhead.streams + overhead.private_pools) > sum(overhead):
            return self._of_other_pools(fits)
        if spare + overhead.never_used >= request and 2 * (
            spare + overhead.never_used
        ) > spare + sum(overhead):
            unused = overhead.never_used and format_size(overhead.never_used)
            return Verdict(
                SETTING,
                "The segment size is the cause.",
                f"{fits} But the allocator wants a segment of more than the {format_size(spare)} "
                "that is left"
                + (
                    f", and {unused} of the segments that it holds is not yet used."
                    if unused
                    else "."
                ),
            )
        return Verdict(
            FRAGMENTATION,
            "Fragmentation.",
            f"{fits} {self._about_fragments()} The {format_size(spare)} not yet reserved is too "
            "little for the segment that the allocator wants.",
        )

    def of_state(self, recorded: int | None) -> Verdict:
        """For a state with no failure. `recorded` is a real peak that the replay falls short of."""
        overhead = self._overhead
        share = f"{format_size(self._live)} of the {format_size(self._reserved)} reserved is live."
        if sum(overhead) <= _NEGLIGIBLE * self._reserved:
            if recorded and recorded - self._live > _NEGLIGIBLE * recorded:
                return Verdict(
                    UNKNOWN_CAUSE,
                    "The file cannot show where the reserved memory went.",
                    f"It says that {format_size(recorded)} was reserved. A replay from an empty "
                    f"cache reserves {format_size(self._reserved)} for {format_size(self._live)} "
                    "of live data, so the rest may be cache from before the recording.",
                )
            return Verdict(LIVE_DATA, "Live data.", f"{share} The allocator wastes little here.")
        largest = max(overhead)
        if largest in (overhead.streams, overhead.private_pools):
            return self._of_other_pools(share)
        if largest == overhead.fragments:
            return Verdict(FRAGMENTATION, "Fragmentation.", f"{share} {self._about_fragments()}")
        if largest == overhead.never_used:
            return Verdict(
                SETTING,
                "The segment size.",
                f"{share} {format_size(largest)} is the ends of segments that the allocator got "
                "in advance, and has not used yet.",
            )
        idle = format_size(self._parts["idle"])
        return Verdict(IDLE, "Idle cache.", f"{share} {idle} is idle, and could be given back.")

    def _of_other_pools(self, opening: str) -> Verdict:
        overhead, delayed = self._overhead, self._parts["delayed"]
        if overhead.private_pools > overhead.streams:
            return Verdict(
                PRIVATE_POOLS,
                "Private pools.",
                f"{opening} {format_size(overhead.private_pools)} is free, but on the other side "
                "of a private pool, such as a CUDA graph's, which shares no memory with others.",
            )
        if delayed >= self._other_streams:
            reasons = (
                f"{format_size(delayed)} is waiting on delayed frees: the program has let go of "
                "it, but another stream is still using it."
            )
        else:
            reasons = (
                f"{format_size(self._other_streams)} is free in the pools of other streams, which "
                "cannot share it."
            )
        return Verdict(STREAMS, "Streams.", f"{opening} {reasons}")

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
            words += (
                f" A block of {format_size(pin.size)} pins {format_size(pin.pinned)}: {pin.place}."
            )
        return words


def about_share(share: Share, limit: int) -> str:
    card = format_size(int(limit / share.default))
    return (
        f"The {format_size(limit)} is {share.owner}'s own share of the card, by default "
        f"{share.default:.0%}, which would make the card {card}. "
        f"Raise {share.variable} to give it more."
    )


def _outside(taken: int) -> str:
    return f"Other processes, the driver's context or libraries held {format_size(taken)}."

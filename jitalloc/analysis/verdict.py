"""Puts an account of memory into plain words."""

from typing import NamedTuple

from jitalloc.analysis.account import Account, Pin
from jitalloc.units import MiB, format_size

LIVE_DATA, FRAGMENTATION, STREAMS = "live data", "fragmentation", "streams"
OUTSIDE, IDLE = "outside", "idle"

_MOST_ROUNDING = 20 * MiB
"""By default, PyTorch asks the driver for no more than this beyond the request."""
_NEGLIGIBLE = 0.1
"""At a peak, overhead below this share of the reserved bytes is not worth chasing."""


class Verdict(NamedTuple):
    cause: str
    words: str


class Judge:
    def __init__(self, account: Account, pins: list[Pin], largest_free: int) -> None:
        self._parts = parts = account.parts()
        self._pins, self._largest_free = pins, largest_free
        self._reserved = sum(parts.values())
        self._streams = len(account.free_by_stream())
        cached = account.bytes["other_pool"] + account.bytes["idle"]
        self._elsewhere = int(cached[account.elsewhere].sum())
        self._idle_here = int(account.bytes["idle"][~account.elsewhere].sum())
        self._free = parts["stranded"] + parts["other_pool"] + parts["idle"]

    def of_failure(
        self, request: int, limit: int | None, device: int | None, device_free: int | None
    ) -> Verdict:
        """`limit` is what the allocator could use, and `device` the size that the user gave.

        `device_free` is what the driver reported at a recorded failure.
        """
        live, wanted = self._parts["live"], format_size(request)
        if limit is None:
            return Verdict(OUTSIDE, f"The system refused {wanted}, and the trace does not say why.")
        if device is not None and device > limit:
            return Verdict(
                OUTSIDE,
                f"Memory was taken outside the allocator. The job runs in {format_size(device)}, "
                f"but the allocator could get only {format_size(limit)}: other processes, the "
                f"driver's context or libraries held {format_size(device - limit)}.",
            )
        if live + request > limit:
            return Verdict(
                LIVE_DATA,
                f"Too much live data. {format_size(live)} is live and {wanted} more was asked for, "
                f"which is {format_size(live + request - limit)} more than the "
                f"{format_size(limit)} available. No allocator setting can help.",
            )
        if device_free is not None and limit - self._reserved >= request + _MOST_ROUNDING:
            return Verdict(
                OUTSIDE,
                f"The cause lies outside the allocator. {wanted} was refused although the device "
                f"still had {format_size(limit - self._reserved)} free: look for a memory "
                "fraction, or another process.",
            )
        fits = f"{wanted} would fit beside the {format_size(live)} of live data."
        if self._by_streams() > self._reserved - live - self._by_streams():
            return Verdict(STREAMS, f"Streams. {fits} {self._about_streams()}")
        spare = format_size(max(limit - self._reserved, 0))
        return Verdict(
            FRAGMENTATION,
            f"Fragmentation. {fits} {self._about_fragments()} The {spare} not yet reserved is too "
            "little for the segment that the allocator wants.",
        )

    def of_peak(self) -> Verdict:
        live, held = self._parts["live"], format_size(self._reserved)
        overhead, share = (
            self._reserved - live,
            f"{format_size(live)} of the {held} reserved is live.",
        )
        if overhead <= _NEGLIGIBLE * self._reserved:
            return Verdict(LIVE_DATA, f"Live data. {share} No allocator setting can save much.")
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
            f"in private pools, which cannot share it ({self._streams} streams hold free memory)."
        )

    def _about_fragments(self) -> str:
        if self._parts["rounding"] > self._free:
            return f"Rounding and headers take {format_size(self._parts['rounding'])}."
        words = (
            f"{format_size(self._free)} is free, but the largest free block is "
            f"{format_size(self._largest_free)}."
        )
        if self._pins and self._pins[0].pinned * 10 >= self._free:
            pin = self._pins[0]
            made = f"from {pin.source}" if pin.source else f"made at event {pin.event}"
            words += f" A block of {format_size(pin.size)} {made} pins {format_size(pin.pinned)}."
        return words

"""What `tune` found for a malloc, and how it prints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitalloc.answers.search.tuning import Tuning
from jitalloc.policies.policy import Policy
from jitalloc.support.text import Table
from jitalloc.units import format_size

_PRINTED = 8


class Spread(NamedTuple):
    """One policy's figures, with a value for each draw. The first is the trace as recorded."""

    peak: tuple[int, ...]
    """The most bytes that malloc held."""
    end: tuple[int, ...]
    """The bytes that it held after the last event."""
    system_calls: tuple[int, ...]


def span(values: tuple[int, ...], write: Callable[[int], str] = format_size) -> str:
    """Such as `90 MiB to 115 MiB`; one figure if both ends read alike."""
    return " to ".join(dict.fromkeys(map(write, (min(values), max(values)))))


def count_span(values: tuple[int, ...]) -> str:
    return span(values, "{:,}".format)


@dataclass(frozen=True, repr=False, kw_only=True)
class MallocTuning(Tuning):
    """Candidates are in order of memory held: the mean of the draws' peaks and ends."""

    spreads: Mapping[Policy, Spread]

    def to_dict(self) -> dict[str, Any]:
        data = super().to_dict()
        for row, candidate in zip(data["candidates"], self, strict=True):
            spread = self.spreads[candidate.policy]._asdict()
            row["ranges"] = {name: [min(values), max(values)] for name, values in spread.items()}
        return data

    def _table(self) -> Table:
        named = {self[0], self.baseline, *(candidate for _, candidate in self.alternatives)}
        simple = [each for each in self if len(each.policy.changed) <= len(self[0].policy.changed)]
        alike = {self.spreads[each.policy]: each for each in reversed(simple)}
        others = [each for each in simple if alike[self.spreads[each.policy]] == each]
        rows = []
        for candidate in filter((named | set(others[:_PRINTED])).__contains__, self):
            peak, end, calls = self.spreads[candidate.policy]
            present = " (present)" if candidate == self.baseline else ""
            settings = (candidate.policy.conf.replace(",", ", ") or "defaults") + present
            rows.append((span(peak), span(end), count_span(calls), settings))
        if left_out := len(self) - len(rows):
            rows.append(("", "", "", f"... {left_out} more; --json has all"))
        return Table(rows, ("held at the peak", "at the end", "system calls", "settings"), range(3))

"""The steps that a snapshot's `external_annotations` mark."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitalloc.formats.snapshot.records import Records
from jitalloc.formats.steps import TimeRange, marks_a_step
from jitalloc.traces.origin import UNKNOWN


def step_marks(annotations: Sequence[Any], source: str) -> list[TimeRange]:
    """Each `START` paired with its `END`. One whose other half was not recorded is open there.

    An annotation's device is only the current one, so every device of the file gets all marks.
    """
    records = Records(annotations, lambda row: f"{source}, annotation {row}")
    records = records.some(np.flatnonzero([*map(marks_a_step, records.values("name"))]))
    times = records.integers("time_us", UNKNOWN).tolist()
    starts: dict[str, list[float]] = defaultdict(list)
    marks = []
    rows = zip(records.values("name"), records.values("stage"), times, strict=True)
    for name, stage, time in rows:
        if stage == "START" and time != UNKNOWN:
            starts[name].append(time)
        elif stage == "END" and time != UNKNOWN:
            marks.append(TimeRange(name, starts[name].pop() if starts[name] else -math.inf, time))
    return marks + [TimeRange(name, start, math.inf) for name in starts for start in starts[name]]

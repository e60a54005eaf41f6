import json

import numpy as np
import pytest

import jitalloc as ja
from tests.formats.common import read
from tests.formats.profiles import memory, profile, span
from tests.formats.snapshot.writer import MiB, entry, segment, snapshot

ADAM, SGD = "Optimizer.step#Adam.step", "Optimizer.step#SGD.step"
TIMES = (5, 15, 25, 35, 45)
CASES = {
    "profiler": ([(" ProfilerStep#7 ", 10, 19), ("ProfilerStep#8", 20, 40)], [-1, 0, 1, 1, -1]),
    "optimizer": ([(ADAM, 12, 16), (ADAM, 30, 35)], [0, 0, 1, 1, 2]),
    "profiler first": (
        [("ProfilerStep#0", 0, 29), ("ProfilerStep#1", 30, 50), (ADAM, 6, 7), (ADAM, 16, 17)],
        [0, 0, 0, 1, 1],
    ),
    "one profiler step": (
        [("ProfilerStep#0", 0, 50), (ADAM, 6, 7), (ADAM, 26, 27)],
        [0, 1, 1, 2, 2],
    ),
    "wrapped": ([(SGD, 1, 16), (SGD, 2, 6), (SGD, 21, 46), (SGD, 22, 26)], [0, 0, 1, 1, 1]),
    "two optimizers": (
        [(SGD, 6, 7), (ADAM, 16, 17), (SGD, 26, 27), (ADAM, 36, 37)],
        [0, 0, 1, 1, 2],
    ),
    "older marks": ([(ADAM, 1, 2), (ADAM, 3, 4), (ADAM, 20, 21)], [0, 0, 1, 1, 1]),
    "none": ([("Optimizer.zero_grad#SGD.zero_grad", 10, 20)], [-1] * 5),
}


@pytest.mark.parametrize(("marks", "steps"), CASES.values(), ids=CASES)
def test_a_profile_has_the_steps_that_it_marks(marks, steps):
    spans = [span(name, start, end - start) for name, start, end in marks]
    spans += [each | {"cat": "gpu_user_annotation", "ts": each["ts"] + 9} for each in spans]
    trace = read(json.dumps(profile(*spans, *(memory(time, 8, time) for time in TIMES))))
    assert trace["step"].tolist() == steps


@pytest.mark.parametrize(("marks", "steps"), CASES.values(), ids=CASES)
def test_a_snapshot_has_the_steps_that_it_marks_and_older_blocks_have_none(marks, steps):
    blocks = [(512 * at, 512, 512) for at in (0, *TIMES)]
    entries = [entry("alloc", 512 * time, 512, time_us=time) for time in TIMES]
    annotations = [
        {"name": name, "stage": stage, "device": 0, "time_us": time}
        for name, *times in marks
        for stage, time in zip(("START", "END"), times, strict=True)
    ]
    data = snapshot([segment(0, 2 * MiB, blocks)], entries)
    data["external_annotations"] = sorted(annotations, key=lambda each: each["time_us"])
    assert read(json.dumps(data))["step"].tolist() == [-1, *steps]


@pytest.mark.parametrize("name", ["torch-profiler/cpu-resnet-sgd", "paddle/mlp-cpu-profile"])
def test_three_recorded_training_steps_each_have_events(shared, name):
    step = ja.read_trace(shared / "traces" / f"{name}.json.gz")["step"]
    assert np.bincount(step[step >= 0])[:3].min() > 10
    assert step.max() <= 3

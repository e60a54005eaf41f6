"""Files that the first release wrote open whole. PyArrow and `json` say what they hold."""

import json
import shutil

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

import jitalloc as ja
from tests.released.frozen import FILES, table

EXPECTED = table("files/expected")


@pytest.mark.parametrize("name", EXPECTED)
def test_a_trace_replays_to_its_figures(name):
    trace, expected = ja.read_trace(FILES / name), EXPECTED[name]
    result = ja.simulate(trace, expected["policy"])
    assert expected == {
        "events": len(trace),
        "stacks": len(trace.origin.stacks),
        "policy": result.policy.name,
        "peak_requested": result.peak_requested,
        "peak_reserved": result.peak_reserved,
        "matched": result.match and result.match.matched,
    }


@pytest.fixture(params=["read", "streamed", "rewritten"])
def opened(request, name, tmp_path):
    if request.param == "streamed":
        return ja.stream_trace(FILES / name).load()
    trace = ja.read_trace(FILES / name)
    if request.param == "read":
        return trace
    trace.write(tmp_path / name)
    return ja.read_trace(tmp_path / name)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_trace_keeps_every_column(name, opened):
    columns = pyarrow.parquet.read_table(FILES / name).to_pydict()
    columns["op"] = [["alloc", "free", "release"].index(op) for op in columns["op"]]
    assert {column: opened[column].tolist() for column in columns} == columns


def as_json(value):
    if not isinstance(value, np.ndarray):
        return value
    return {key: value[key].tolist() for key in value.dtype.names or ()} or value.tolist()


@pytest.mark.parametrize("name", EXPECTED)
def test_a_trace_keeps_its_stacks_and_recording(name, opened):
    stored = json.loads(pyarrow.parquet.read_metadata(FILES / name).metadata[b"jitalloc.origin"])
    origin = opened.origin
    stacks = [[stored["frames"][frame] for frame in stack] for stack in stored["stacks"]]
    assert [[list(frame) for frame in stack] for stack in origin.stacks] == stacks
    assert (origin.format, origin.device) == (stored["format"], stored["device"])
    assert (origin.repairs, list(origin.notes)) == (stored["repairs"], stored["notes"])
    assert (origin.recording is None) == (stored["recording"] is None)
    for field, value in (stored["recording"] or {}).items():
        assert as_json(getattr(origin.recording, field)) == value, field


@pytest.mark.parametrize("policy", ["tlsf", "bfc"], ids=["a run that it has", "a new run"])
@pytest.mark.parametrize(
    ("name", "read"),
    [("sweep.csv", pyarrow.csv.read_csv), ("sweep.parquet", pyarrow.parquet.read_table)],
)
def test_a_sweep_into_a_released_output_loses_no_row(name, read, policy, tmp_path):
    output = shutil.copyfile(FILES / name, tmp_path / name)
    before = read(output)
    ran = ja.sweep({"steady": ja.workloads.steady(5000)}, [policy], output=output)
    after = read(output).select(before.column_names).to_pylist()
    assert [row for row in before.to_pylist() if row not in after] == []
    assert ran["run"][0].as_py() in [row["run"] for row in after]

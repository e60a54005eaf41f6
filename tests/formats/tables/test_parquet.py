import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import jitalloc as ja
from jitalloc.formats.tables import batches
from jitalloc.formats.tables.origin_json import ROWS_CHANGED, USES_DROPPED
from tests.formats.common import DATA, events, everything, plain, read, refusal

VERSION_1 = DATA / "version-1.parquet"


def rewritten(version="1", change=lambda origin: None, rows=None):
    origin = json.loads(pq.read_metadata(VERSION_1).metadata[b"jitalloc.origin"])
    change(origin)
    footer = {"jitalloc.version": version, "jitalloc.origin": json.dumps(origin)}
    return saved(pq.read_table(VERSION_1).slice(0, rows).replace_schema_metadata(footer))


def saved(table):
    file = pa.BufferOutputStream()
    pq.write_table(table, file)
    return file.getvalue().to_pybytes()


def test_a_copy_keeps_everything(tmp_path):
    everything().write(tmp_path / "run.parquet")
    assert plain(ja.read_trace(tmp_path / "run.parquet")) == plain(everything())


def test_a_file_of_version_1_still_opens_whole():
    assert plain(ja.read_trace(VERSION_1)) == plain(everything())
    assert plain(ja.stream_trace(VERSION_1).load()) == plain(everything())
    assert plain(read(gzip.compress(VERSION_1.read_bytes()))) == plain(everything())


def test_a_copy_of_each_sample_keeps_everything(shared, tmp_path):
    paths = [path for path in shared.glob("traces/*/*") if path.suffix != ".md"]
    assert paths
    for path in paths:
        trace = ja.read_trace(path)
        trace.write(tmp_path / "copy.parquet")
        assert plain(ja.read_trace(tmp_path / "copy.parquet")) == plain(trace), path.name


def test_an_empty_trace_is_kept(tmp_path):
    ja.Trace([], [], []).write(tmp_path / "run.parquet")
    assert len(ja.read_trace(tmp_path / "run.parquet")) == 0


def test_other_tools_see_ops_as_text():
    assert pq.read_table(VERSION_1)["op"].to_pylist()[2:] == ["free", "alloc", "release"]


def test_a_plain_table_from_elsewhere_is_read():
    columns = {"Size": [4096.0, None], "OP": ["malloc", "free"], "id": ["x", "x"]}
    trace = read(saved(pa.table(columns | {"stack": ["f", "g"], "time": [0.5, 0.75]})))
    assert events(trace) == [("alloc", 0, 4096), ("free", 0, 0)]
    assert trace.columns == ("op", "id", "size")


def test_a_newer_version_is_refused():
    assert "version 2, and this jitalloc reads up to version 1" in refusal(rewritten("2"))


def test_a_recording_is_dropped_when_another_tool_has_removed_rows():
    trace = read(rewritten(rows=2))
    assert (len(trace), trace.origin.recording, trace.origin.repairs[ROWS_CHANGED]) == (2, None, 1)


def with_use(event, allocation):
    uses = {"event": [event], "allocation": [allocation], "written": [True]}
    return lambda origin: origin.update(uses=uses)


def test_uses_are_dropped_when_another_tool_has_removed_rows():
    assert len(read(rewritten(change=with_use(4, 3))).origin.uses) == 1
    origin = read(rewritten(change=with_use(4, 3), rows=2)).origin
    assert (len(origin.uses), origin.repairs[USES_DROPPED]) == (0, 1)


@pytest.mark.parametrize(
    "change",
    [
        with_use(6, 3),
        with_use(4, 5),
        lambda origin: origin.pop("frames"),
        lambda origin: origin.update(stacks=[[], [-1], [0]]),
        lambda origin: origin.update(notes=[3]),
        lambda origin: origin["recording"].update(capacity="large"),
        lambda origin: origin["recording"].update(start_blocks=[512] * 6),
        lambda origin: origin["recording"]["failures"].update(event=[5]),
        lambda origin: origin["recording"]["system_calls"].update(event=[1]),
        lambda origin: origin["recording"]["system_calls"].update(address=[2**70, 1]),
    ],
)
def test_a_footer_that_cannot_be_right_is_refused(change):
    assert "damaged" in refusal(rewritten(change=change))


def test_a_cut_or_a_changed_byte_is_noticed():
    data = VERSION_1.read_bytes()
    assert "cut short or damaged" in refusal(data[:-9])
    assert "cut short or damaged" in refusal(data.replace(b"release", b"relaese", 1))


def test_too_many_events_for_memory_can_still_be_streamed(monkeypatch):
    monkeypatch.setattr(batches, "MAX_EVENTS", 4)
    assert "limit of 4 events" in refusal(VERSION_1.read_bytes())
    assert sum(map(len, ja.stream_trace(VERSION_1))) == 5

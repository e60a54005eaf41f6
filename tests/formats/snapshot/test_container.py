import copy
import gc
import gzip
import io
import json
import pickle
import re

import pytest

from jitalloc.errors import TraceError
from jitalloc.formats import read_trace
from tests.formats.snapshot.writer import Job, contents, page, read_bytes
from tests.traces.pytorch import import_torch

DATA = Job(seed=1).snapshot(first=100)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]


@pytest.fixture(scope="module")
def expected():
    return contents(read_trace(DATA))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_pickle_protocol_reads_the_same(protocol, expected):
    assert contents(read_bytes(pickle.dumps(DATA, protocol))) == expected


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("form", [lambda data: json.dumps(data, indent=1, sort_keys=True), page])
def test_text_forms_read_the_same_however_they_are_saved(form, line_end, encoding, expected):
    assert contents(read_bytes(form(DATA).replace("\n", line_end).encode(encoding))) == expected


@pytest.mark.parametrize("data", [pickle.dumps(DATA), json.dumps(DATA).encode()], ids=len)
def test_a_compressed_snapshot_reads_the_same(data, expected):
    assert contents(read_bytes(gzip.compress(data))) == expected


def test_frames_that_a_pickle_does_not_share_give_the_same_stacks(expected):
    assert contents(read_bytes(pickle.dumps(json.loads(json.dumps(DATA))))) == expected


@pytest.mark.parametrize("dump", [pickle.dumps, lambda data: json.dumps(data).encode()])
def test_a_bare_list_of_segments_is_a_snapshot_without_history(dump):
    whole = contents(read_trace({"segments": DATA["segments"]}))
    assert contents(read_bytes(dump(DATA["segments"]))) == whole


def test_the_page_of_pytorchs_own_viewer_is_read(expected):
    import_torch()
    from torch.cuda._memory_viz import trace_plot

    assert contents(read_bytes(trace_plot(DATA).encode())) == expected


def test_a_loaded_snapshot_is_left_as_it_is():
    before = copy.deepcopy(DATA)
    read_trace(DATA)
    assert before == DATA


def test_the_garbage_collector_runs_again_after_an_error():
    with pytest.raises(TraceError):
        read_bytes(b"\x80\x04]")
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (page(DATA)[:500], "holds no snapshot, or is cut short"),
        (page(DATA) + page(DATA), "several snapshots"),
        (page(DATA).replace('"base64": "', '"base64": "AAAA'), "pickle is damaged"),
        ('<p>local_files = [{"base64": "A"}]', "page is damaged"),
        (json.dumps(DATA)[:5000], "not a valid snapshot"),
        ('{"segments": [{}]}', "$.segments[0]"),
        ('{"segments": [], "x": ' + "[" * 100_000, "nested too deeply"),
        ('{"segments": [], "allocator_settings": [' + "{}," * 3_000_000, "for every 8 bytes"),
    ],
    ids=range(8),
)
def test_a_damaged_text_form_is_refused(text, problem):
    with pytest.raises(TraceError, match=re.escape(problem)):
        read_trace(io.StringIO(text))

import gzip
import io
import os
import pickle
import pickletools
import struct
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitalloc.errors import TraceError
from jitalloc.files.source import Source
from jitalloc.files.unpickle import load_plain
from jitalloc.formats import read_trace
from tests.formats.snapshot.writer import (
    Job,
    MiB,
    as_lists,
    contents,
    entry,
    read_bytes,
    segment,
    snapshot,
)

PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
)


def load(data):
    return as_lists(load_plain(io.BytesIO(data), "run.pickle"))


@given(PLAIN, st.integers(2, 5))
def test_plain_data_loads_as_it_was_saved(data, protocol):
    expected = as_lists(data)
    assert load(pickle.dumps(data, protocol)) == expected
    assert load(pickletools.optimize(pickle.dumps([data, data], protocol))) == [expected] * 2


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_of_many_pieces_loads(protocol):
    data = [{"text": "x" * 3 * MiB}] + [{"n": n, "big": 2**70 + n} for n in range(50_000)]
    assert load(pickle.dumps(data, protocol)) == data


def test_a_list_appended_in_one_batch_loads_as_libtorch_writes_it():
    data = b"\x80\x02](" + b"}(X\x01\0\0\0aK\x02u" * 300_000 + b"e."
    assert load_plain(io.BytesIO(data), "run.pickle").column("a").values(None) == [2] * 300_000


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_that_names_a_function_is_refused_without_calling_it(protocol, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(TraceError, match=r"byte \d+: the pickle names a class or function"):
        read_bytes(pickle.dumps({"segments": [MakesAFolder()]}, protocol))
    assert not (tmp_path / "made").exists()


def test_every_truncation_is_refused():
    whole = pickle.dumps(Job(seed=0, calls=3).snapshot())
    for length in range(2, len(whole)):
        with pytest.raises(TraceError, match="cut short"):
            read_bytes(whole[:length])


@pytest.mark.parametrize(
    "body",
    [
        b"\x95" + struct.pack("<Q", 2) + b"NJ\0\0\0\0.",  # an opcode overruns its frame
        b"\x95" + struct.pack("<Q", 20) + b"\x95" + struct.pack("<Q", 2) + b"N." * 9,
        b"h\x00.",
        b"\x94.",
        b"e.",
        b"(N\x86.",
        b"NNa.",
        b"]K\x05Ns.",
        b"\x8c\x01\xff.",
        b"\x8f.",
        b".",
        b"(.",
        b"(\x94N.",
        b"}(Nu.",
        b")Na.",
        b"\x80\x06N.",
        b"\x95" + struct.pack("<Q", 9) + b"N.",  # the frame is cut short
    ],
)
def test_misplaced_opcodes_are_refused(body):
    with pytest.raises(TraceError, match="damaged"):
        load(b"\x80\x04" + body)


@pytest.mark.parametrize("protocol", [2, 4])
def test_integers_keep_their_value_at_every_width(protocol):
    numbers = [sign * 2**bits + near for bits in range(72) for sign in (1, -1) for near in (-1, 0)]
    assert load(pickle.dumps(numbers, protocol)) == numbers


@given(st.lists(st.dictionaries(st.sampled_from(["a", "ab", "é", 1, "a" * 9]), PLAIN), max_size=5))
@settings(max_examples=30)
def test_a_column_has_each_rows_value(rows):
    rows = [*rows, dict.fromkeys(map(str, range(2500))) | {"ab": 7}, {"a": 1}, *rows]
    items = load_plain(io.BytesIO(pickle.dumps(rows)), "run.pickle")
    for key in ("a", "ab", "é", "a" * 9, "b"):
        expected = as_lists([row.get(key, "none") for row in rows])
        assert as_lists(items.column(key).values("none")) == expected
        values, index = items.column(key).distinct()
        assert as_lists([values.values("none")[at] for at in index]) == expected


def test_the_last_of_two_values_for_a_key_holds():
    row = b"}(\x8c\x01aK\x01\x8c\x01aK\x02\x8c\x01bK\x03u\x8c\x01bK\x04s"
    items = load_plain(io.BytesIO(b"\x80\x04]" + row + b"a."), "run.pickle")
    assert [items.column(key).values(None) for key in "ab"] == [[2], [4]]


def test_a_wide_dictionary_that_a_list_has_many_times_is_searched_once():
    wide = dict.fromkeys(range(200_000)) | entry("snapshot", 0, 0)
    assert len(read_bytes(pickle.dumps({"device_traces": [[wide, dict(wide)] * 100_000]}))) == 0


def test_every_real_snapshot_reads_as_python_loads_it(shared):
    paths = [*shared.glob("traces/torch-snapshot/*"), *shared.glob("gpu/**/*.pickle*")]
    assert len(paths) > 50
    for path in paths:
        with Source(path) as source:
            data = source.read()
        loaded = pickle.loads(data)
        assert contents(read_bytes(data)) == contents(read_trace(loaded)), path


def itself():
    loop = []
    loop.append(loop)
    return loop


def doubled(times=60):
    value = []
    for _ in range(times):
        value = [value, value]
    return value


@pytest.mark.parametrize("value", [itself, doubled])
@pytest.mark.parametrize(
    "key", ["action", "addr", "size", "stream", "time_us", "frames", "pool_id"]
)
def test_an_endless_value_in_an_entry_is_refused(key, value):
    with pytest.raises(TraceError, match=key):
        read_bytes(pickle.dumps(snapshot([], [entry("alloc", 0, 1) | {key: value()}])))


@pytest.mark.parametrize("value", [itself, doubled])
def test_an_endless_value_under_an_unknown_key_is_never_walked(value):
    def allocation(offset):
        stack = [{"filename": "a.py", "line": 1, "name": "f", "extra": value()}]
        return entry("alloc", offset, 1, frames=stack)

    data = {"device_traces": [[allocation(512 * n) for n in range(4)]]}
    data["itself"] = data
    assert read_bytes(pickle.dumps(data))["stack"].tolist() == [1, 1, 1, 1]


def test_a_long_stack_that_many_entries_share_is_read_once():
    stack = [{"filename": "a.py", "line": 1, "name": "f"}] * 100_000
    entries = [entry("alloc", 512 * n, 1, frames=stack) for n in range(10_000)]
    trace = read_bytes(pickle.dumps({"device_traces": [entries]}))
    assert [len(each) for each in trace.origin.stacks] == [0, 100_000]


def billion_references():
    batch = gzip.compress(b"(" + b"h\x00" * 1_000_000 + b"e")
    return gzip.compress(b"\x80\x02}q\x00]") + batch * 1000 + gzip.compress(b".")


def billion_blocks():
    blocks = [{"size": 0, "state": "inactive"}] * 100_000
    return pickle.dumps([segment(n * MiB, MiB, blocks=blocks) for n in range(10_000)])


BOMBS = {
    "repeats more than the limit": billion_references,
    "a list of blocks of its own": billion_blocks,
    "a list of its own for each device": lambda: pickle.dumps(
        {"device_traces": [[entry("alloc", 0, 1)] * 900_000] * 1000}
    ),
    "limit of 1,024 devices": lambda: pickle.dumps({"device_traces": [[]] * 900_000}),
    "one container for every": lambda: gzip.compress(b"\x80\x02](" + b"}" * 50_000_000),
    "byte 3: the pickle is damaged": lambda: b"\x80\x02Nr\xff\xff\xff\xff.",
    "byte 2: the pickle claims": lambda: b"\x80\x04\x8e" + struct.pack("<Q", 2**40) + b".",
    "claims a value longer": lambda: b"\x80\x04\x95" + struct.pack("<Q", 2**63) + b"N.",
    "a key that is neither": lambda: b"\x80\x02})" + b"\x85" * 500_000 + b"Ns.",
}
UNDER_A_CAP = """
import resource, sys
from jitalloc.errors import TraceError
from jitalloc.formats import read_trace

read_trace(sys.argv[1])
with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[2:]:
    try:
        print(read_trace(path))
    except TraceError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_pickles_that_would_exhaust_memory_or_time_are_refused_under_a_cap(tmp_path):
    makers = [lambda: pickle.dumps(Job(seed=0).snapshot()), *BOMBS.values()]
    paths = [tmp_path / f"{number}.pickle" for number in range(len(makers))]
    for path, make in zip(paths, makers, strict=True):
        path.write_bytes(make())
    command = [sys.executable, "-c", UNDER_A_CAP, *paths]
    output = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    for problem, line in zip(BOMBS, output.stdout.splitlines(), strict=True):
        assert problem in line

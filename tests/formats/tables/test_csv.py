import csv
import gzip

import pytest

import jitalloc as ja
from jitalloc.traces.trace import STRAY_FREES
from tests.formats.common import changes, churn, events, everything, read, refusal

HEADER = "op,id,size,stream\n"
LARGE = 70_000
"""So many blocks take more than two of the blocks of text that PyArrow parses."""


@pytest.mark.parametrize(
    "text",
    [
        "op,id,size\nalloc,7,4096\nfree,7,0\n",
        "op;id;size\nalloc;7;4096,0\nfree;7;\n",
        "op\tid\tsize\nalloc\t7\t4 KiB\nfree\t7\t\n",
        "op  id  size\nalloc  7  4096\nfree  7  0\n",
        "| op | id | size |\n|---|---|---|\n| alloc | 7 | 4096 |\n| free | 7 | |\n",
        "sep=;\nSize (bytes);Operation;ID\n4096.0;MALLOC;0x7\n4096;Free;7.0\n",
        "Trace of op, id, size\nrun 3,,\n,,\nop,id,size\n\nalloc,7,0x1000\n,,\n# done\nfree,7",
        '"","op","id","size","why"\n"1","alloc","7","4,096","a,\nb"\n"2","free","7",NA,""\n',
        "op,id,size,time,stack\nalloc,7,4 096,9:15,f()\nop,id,size,time,stack\nfree,7,-4096,,\n",
        " op , id , size ,\n alloc , 7 , 4.096E+03 ,\n free , 7 , 0 ,\n",
    ],
)
def test_ways_of_writing_a_table_give_the_same_events(text):
    trace = read(text)
    assert events(trace) == [("alloc", 7, 4096), ("free", 7, 0)]
    assert (trace.columns, trace.origin.repairs) == (("op", "id", "size"), {})


def test_text_ids_pair_frees_with_allocations():
    text = "op,id,size\nalloc,w,1\nalloc,0,2\nalloc,W,3\nrelease,,\nfree,W,\nfree,w,\nfree,0,\n"
    assert changes(read(text)) == [1, 2, 3, 0, -3, -1, -2]


def test_a_header_alone_is_an_empty_trace_and_a_size_may_be_zero():
    assert len(read(HEADER)) == 0
    assert events(read(HEADER + "alloc,1,0,0")) == [("alloc", 1, 0)]


@pytest.mark.parametrize(
    ("cells", "sizes"),
    [
        (["1.024", "1.048.576"], [1024, 1048576]),
        (["1,024", "1,048,576"], [1024, 1048576]),
        (["512.000", "4096.000"], [512, 4096]),
        (["1,5 KiB", "2,000 KiB"], [1536, 2048]),
    ],
)
def test_one_cell_settles_the_decimal_mark_of_its_column(cells, sizes):
    rows = [f"alloc;{id};{cell}\n" for id, cell in enumerate(cells)]
    assert read("op;id;size\n" + "".join(rows)).size.tolist() == sizes


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("free,77,0,0", "id 77 is freed twice (first on line 6)"),
        ("alloc,5,1,0", "id 5 is allocated again while it is live (first on line 7)"),
        ("resize,1,8,0", "unknown op 'resize'; the ops are alloc, free and release"),
        ("alloc,1,-8,0", "size -8 is negative"),
        (f"alloc,1,{2**60},0", f"size {2**60} is more than the limit of 1 PiB"),
        (f"alloc,1,{10**25},0", f"size must be from 0 to 1 PiB, not {10**25}"),
        ("alloc,1,,0", "the size of this allocation is missing"),
        ("alloc,,8,0", "the id is missing"),
        ("alloc,1,8,main", "stream 'main' is not a whole number of 64 bits"),
        ("alloc,1,4,096,0", "there are 5 cells, but the header has 4"),
        ('alloc,"1,8,0\nalloc,2,8,0', "a quotation mark is not closed"),
    ],
)
def test_an_error_names_the_true_line(row, problem):
    text = f"A title\n\n{HEADER}alloc,77,8,0\n\nfree,77,0,0\nalloc,5,1,0\n\n{row}\n"
    assert refusal(text) == f"run.csv, line 9: {problem}"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("op;id;size\nalloc;1;4.000\n", "line 2: size '4.000' may mean 4 or 4000"),
        ("op,id,size\nalloc,1,1.234\n", "line 2: size must be a whole number"),
        ("op,id,size,Size\nalloc,1,2,3\n", "line 1: columns 3 and 4 both give the size"),
        ("op,id,megabytes\nalloc,1,2\n", "line 1: there is no size column"),
        ("alloc,1,2\nfree,1,0\n", "line 1: there is no header"),
        ("alloc,1,2\nop,id,size\nfree,1,0\n", "line 1: there is no header"),
        (HEADER + "alloc,1,4096,0\nalloc,2,40", "line 3: the file ends in the middle of a row"),
    ],
)
def test_an_ambiguous_file_is_refused(text, problem):
    assert problem in refusal(text)


def test_a_free_of_an_unseen_block_is_dropped_and_counted():
    trace = read(HEADER + "free,9,0,0\nalloc,1,8,0\n")
    assert events(trace) == [("alloc", 1, 8)]
    assert trace.origin.repairs == {STRAY_FREES: 1}


@pytest.mark.parametrize(
    "odd",
    ["", "release,,,", "alloc,name,4 KiB,3", 'alloc,"-1","5",0', "Malloc,-1,5,", "free,-9,0,0"],
)
def test_a_large_file_reads_as_its_rows_say_and_keeps_true_lines(odd):
    rows = churn(LARGE)
    regular = changes(read(HEADER + "\n".join(rows)))
    assert regular[:12] == [*range(1000, 1011), -1000]
    assert sorted(regular) == [*range(-999 - LARGE, -999), *range(1000, 1000 + LARGE)]
    rows.insert(LARGE, odd)
    added = changes(read(HEADER + odd))
    assert changes(read(HEADER + "\n".join(rows))) == regular[:LARGE] + added + regular[LARGE:]
    problem = f"line {len(rows) + 2}: id 0 is freed twice (first on line 13)"
    assert problem in refusal(HEADER + "\n".join([*rows, "free,0,0,0"]))


def test_cells_of_several_lines_may_span_blocks():
    rows = [f'{row},"one\ntwo"' for row in churn(LARGE)]
    text = "op,id,size,stream,why\n" + "\n".join([*rows, "alloc,1,-1,0,"])
    assert f"line {2 * len(rows) + 2}: size -1 is negative" in refusal(text)


def test_written_csv_is_plain_and_keeps_what_a_replay_needs(tmp_path):
    everything().write(tmp_path / "run.csv.gz")
    assert gzip.decompress((tmp_path / "run.csv.gz").read_bytes()).decode().split("\n")[:3] == [
        "op,id,size,stream,pool,free_requested",
        "alloc,7,400,0,0,-1",
        f"alloc,-3,2097152,{2**63 + 5},1,-1",
    ]
    copy = ja.read_trace(tmp_path / "run.csv.gz")
    for name in ("op", "id", "size", "stream", "pool", "free_requested"):
        assert copy[name].tolist() == everything()[name].tolist()


def test_a_plain_trace_is_written_with_four_columns(tmp_path):
    ja.Trace(["alloc", "release"], [1, 0], [8, 0]).write(tmp_path / "run.csv")
    assert (tmp_path / "run.csv").read_text() == HEADER + "alloc,1,8,0\nrelease,0,0,0\n"


def test_a_vector_is_a_trace(shared):
    paths = sorted(shared.glob("vectors/*/boundaries.csv.gz"))
    assert paths
    for path in paths:
        with gzip.open(path, "rt") as file:
            rows = [(r["op"], int(r["id"]), int(r["size"])) for r in csv.DictReader(file)]
        assert events(ja.read_trace(path)) == rows


@pytest.mark.parametrize("title", ["{run 3}", "[run 3]", "€ per byte"])
def test_a_title_may_begin_as_json_or_a_pickle_does(title):
    data = f"{title}\n{HEADER}alloc,7,4096,0\n".encode("cp1252")
    assert events(read(data)) == [("alloc", 7, 4096)]


def test_json_that_names_the_columns_is_not_taken_for_a_header():
    assert "not a trace in any known format" in refusal('[{"keys": ["at", "op", "id", "size"]}]')


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_joined_files_may_each_have_a_byte_order_mark(encoding):
    parts = [(HEADER + row).encode(encoding) for row in ("alloc,7,4096,0\n", "free,7,0,0\n")]
    assert events(read(b"".join(parts))) == [("alloc", 7, 4096), ("free", 7, 0)]

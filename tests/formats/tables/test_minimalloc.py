import itertools

import numpy as np
import pytest

import jitalloc as ja
from jitalloc.files.source import Source
from jitalloc.formats.tables import minimalloc
from jitalloc.formats.tables.minimalloc import EMPTY_LIFETIMES, write_plan
from tests.formats.common import changes, events, named, read, refusal

HEADER = "id,lower,upper,size\n"


def read_lifetimes(file):
    with Source(file) as opened:
        return minimalloc.read_lifetimes(opened)[0]


def test_a_block_is_freed_before_the_next_is_born_at_the_same_moment():
    trace = read(HEADER + "late,3,9,20\nearly,0,3,10\nnever,4,4,30\n")
    assert events(trace) == [("alloc", 1, 10), ("free", 1, 0), ("alloc", 0, 20), ("free", 0, 0)]
    assert trace.origin.repairs == {EMPTY_LIFETIMES: 1}


def test_a_real_problem_peaks_at_its_busiest_moment(shared):
    path = shared / "plans/A.1048576.csv"
    _, lower, upper, size = read_lifetimes(path)
    busiest = max(size[(lower <= moment) & (moment < upper)].sum() for moment in lower)
    assert max(itertools.accumulate(changes(ja.read_trace(path)))) == busiest


def test_lifetimes_keep_their_ids_as_text():
    ids, *numbers = read_lifetimes(named("Plan\nSize;Upper;Lower;ID\n4 KiB;1,2E+01;0x2;007\n"))
    assert (ids, [column.tolist() for column in numbers]) == (["007"], [[2], [12], [4096]])


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ("a,0,1,1\n\na,1,2,1", "line 4: id 'a' is listed twice (first on line 2)"),
        ("a,5,1,1", "line 2: upper 1 is less than lower 5"),
        ("a,0,soon,1", "line 2: upper 'soon' is not a whole number"),
        ("a,0,1,-1", "line 2: size must be from 0"),
        ("a,0,1,1\nb,0,2,2\nTotal,0,3,3", "line 4: this row is a total"),
    ],
)
def test_a_wrong_lifetime_is_refused_with_its_line(rows, problem):
    assert problem in refusal(HEADER + rows)


def test_an_alignment_that_a_plan_could_break_is_refused():
    text = "id,lower,upper,size,alignment\na,0,1,64,1\nb,0,1,{},64\n"
    assert read_lifetimes(named(text.format(128))).ids == ["a", "b"]
    with pytest.raises(ja.TraceError, match="line 3: alignment 64"):
        read_lifetimes(named(text.format(100)))


def side_by_side(ids):
    return minimalloc.Intervals(ids, *(np.full(len(ids), value) for value in (0, 1, 8)))


def test_a_plan_is_safe_in_a_spreadsheet_and_reads_back(tmp_path):
    ids = ["b,1", "=SUM(A1)", "'=x", "-7", "@home"]
    write_plan(tmp_path / "plan.csv", side_by_side(ids), np.arange(0, 40, 8))
    assert (tmp_path / "plan.csv").read_text().split() == [
        "id,lower,upper,size,offset",
        '"b,1",0,1,8,0',
        "'=SUM(A1),0,1,8,8",
        "''=x,0,1,8,16",
        "-7,0,1,8,24",
        "'@home,0,1,8,32",
    ]
    assert read_lifetimes(tmp_path / "plan.csv").ids == ids


def test_an_empty_lifetime_cannot_be_planned_and_its_line_is_named():
    with pytest.raises(ja.TraceError, match="line 4: the lifetime is empty"):
        read_lifetimes(named(HEADER + "a,0,3,10\n\nb,4,4,30\n"))


def test_a_plan_is_not_written_under_the_name_of_a_parquet_file(tmp_path):
    with pytest.raises(ja.ArgumentError, match="a plan is written as CSV"):
        write_plan(tmp_path / "plan.Parquet", side_by_side(["a"]), np.array([0]))
    assert not list(tmp_path.iterdir())

import gzip

import pytest

from tests.formats.common import refusal


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("v 10400 3\nX ./a.out\nI 1000 3e8\ns 5 a.out\na 20 1\n+ 0\n- 0\n", "heaptrack"),
        (gzip.compress(b"v 10400 3\nx 7 ./a.out\n", mtime=0), "heaptrack"),
        ("[[1700, 1701], [[0, 0, 8], [0, 8, 8]]]", "export_memory_timeline"),
        ("[[-1, 1, 4096, 0], [1701, 2, 512, 3]]", "export_memory_timeline"),
        ("<html>\n<head><title>GPU Memory Timeline HTML</title>", "export_memory_timeline"),
        ("desc: (none)\ncmd: ./a.out\ntime_unit: i\n", "Massif"),
        ("heap_v2/524288\n  t*: 1: 8 [0: 0]\n", "jemalloc"),
    ],
)
def test_a_known_file_that_holds_no_trace_is_refused_by_name(content, name):
    problem = refusal(content)
    assert name in problem
    assert "instead" in problem


def test_the_text_of_an_error_is_refused_with_the_answer_that_reads_it():
    assert "explain reads that" in refusal("CUDA out of memory. Tried to allocate 1.50 GiB.\n")

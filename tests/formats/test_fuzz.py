import itertools

import pytest

from jitalloc import TraceError
from jitalloc.formats.tables import csv
from scripts.fuzz_readers import fault, mutants, samples
from tests.formats.common import plain, read

SAMPLES = samples()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_mutated_file_gives_a_trace_or_a_trace_error(name):
    assert set(map(fault, itertools.islice(mutants(SAMPLES[name], seed=0), 100))) == {""}


def outcome(data):
    try:
        return plain(read(data))
    except TraceError as error:
        return str(error).partition(":")[0]


def test_pyarrow_and_python_read_a_mutated_csv_alike(monkeypatch):
    files = list(itertools.islice(mutants(SAMPLES["bfc.vector.csv"], seed=0), 400))
    by_python = list(map(outcome, files))
    monkeypatch.setattr(csv, "ARROW_FROM", 0)
    assert list(map(outcome, files)) == by_python

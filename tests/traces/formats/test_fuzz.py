import itertools

import pytest

from scripts.fuzz_readers import fault, mutants, samples

SAMPLES = samples()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_mutated_file_gives_a_trace_or_a_trace_error(name):
    assert set(map(fault, itertools.islice(mutants(SAMPLES[name], seed=0), 100))) == {""}

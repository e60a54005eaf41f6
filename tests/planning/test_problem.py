import numpy as np
import pytest

from jitalloc.errors import StateError
from jitalloc.planning.problem import make_problem, validate
from tests.planning.problems import scattered, together


@pytest.mark.parametrize("seed", range(20))
def test_sections_stand_for_lifetimes(seed):
    lower, upper, size = scattered(seed, 1 + 4 * seed, longest=1 + 3 * seed, largest=99)
    problem = make_problem(lower, upper, size, 1)
    assert (together(problem.first, problem.stop) == together(lower, upper)).all()

    sections = np.arange(problem.sections)[:, None]
    live = (problem.first <= sections) & (sections < problem.stop)
    sums = (live * size).sum(axis=1)
    assert (problem.live(size) == sums).all()
    assert (problem.greatest_by_section(size) == (live * size).max(axis=1)).all()
    assert (problem.greatest_by_buffer(sums) == (live.T * sums).max(axis=1)).all()


def test_validation_finds_exactly_the_overlaps():
    clashes = 0
    for seed in range(500):
        lower, upper, size = scattered(seed, 6, longest=3, largest=4)
        offsets = np.random.default_rng([seed, 1]).integers(0, 16, 6)
        if (together(lower, upper) & together(offsets, offsets + size)).any():
            clashes += 1
            with pytest.raises(StateError, match="overlap"):
                validate(lower, upper, size, offsets, 1)
        else:
            validate(lower, upper, size, offsets, 1)
    assert 100 < clashes < 450


@pytest.mark.parametrize("offset", [-8, 4])
def test_validation_refuses_a_negative_or_unaligned_offset(offset):
    with pytest.raises(StateError, match=f"a buffer lies at {offset}"):
        validate(*np.array([[0], [1], [1], [offset]]), 8)

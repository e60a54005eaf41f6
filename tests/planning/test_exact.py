import numpy as np
import pytest

from jitalloc.planning.exact import IMPOSSIBLE, PACKED, Packer, Style
from jitalloc.planning.problem import make_problem, validate
from tests.planning.problems import NEEDS_A_GAP, fits, knotted, tiling


def verdicts(buffers, capacity, alignment=1, steps=10**6):
    """What attempts in several styles say. Each plan that one finds is checked."""
    lower, upper, size = (column[np.argsort(buffers[0])] for column in buffers)
    problem, random = make_problem(lower, upper, size, alignment), np.random.default_rng(0)
    packer, ceiling = Packer(problem, np.zeros(problem.sections, int)), capacity + alignment - 1
    found = set()
    for flush, gravity in [(0.0, 0.0), (1.0, 0.0), (0.0, 1e3), (1.0, 1.0)]:
        packer.restart(1)
        style = Style(capacity, ceiling, random.random(len(size)), flush, gravity)
        found.add(verdict := packer.advance(style, steps))
        if verdict == PACKED:
            validate(lower, upper, size, packer.offsets, alignment)
            assert (packer.offsets + size).max() <= capacity
    return found


@pytest.mark.parametrize("alignment", [1, 2, 3])
def test_the_verdict_is_that_of_brute_force(alignment):
    impossible = 0
    for buffers in [NEEDS_A_GAP, *(knotted(seed, 8 + seed % 12) for seed in range(200))]:
        capacity = make_problem(*buffers, alignment).bound()
        while not fits(*buffers, capacity, alignment):
            assert verdicts(buffers, capacity, alignment) == {IMPOSSIBLE}
            capacity, impossible = capacity + 1, impossible + 1
        assert verdicts(buffers, capacity, alignment) == {PACKED}
    assert impossible


def test_a_problem_that_has_a_plan_is_never_called_impossible():
    found = set().union(*(verdicts(tiling(seed, 45), 1024, steps=5000) for seed in range(200)))
    assert PACKED in found
    assert IMPOSSIBLE not in found


def test_the_tables_grow_when_a_descent_is_long():
    lower = np.arange(600)
    assert verdicts((lower, 1200 - lower // 2, lower + 1), 600 * 601 // 2) == {PACKED}

"""Fits each block's bytes as a polynomial of the job's size."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jitalloc.traces.origin import UNKNOWN

LAWS = ("constant", "linear", "quadratic", "cubic", "line", "parabola", "guessed", "unpaired")
"""The first four are c * n**k. A line has a constant term, and is checked by a third recording;
a guess is a line through the two largest recordings, with nothing to check it."""
CONSTANT, LINEAR, QUADRATIC, CUBIC, LINE, PARABOLA, GUESSED, UNPAIRED = range(len(LAWS))
_TERMS = CUBIC + 1


class Laws(NamedTuple):
    kind: np.ndarray
    """Each block's code in `LAWS`."""
    terms: np.ndarray
    """A row for each block: its coefficients of 1, n, n**2 and n**3."""

    def at(self, size: int) -> np.ndarray:
        """Each block's bytes, as doubles."""
        return np.rint(self.terms @ float(size) ** np.arange(_TERMS))


def fit_laws(sizes: Sequence[int], observed: np.ndarray) -> Laws:
    """`observed` has a row for each block, and its bytes or `UNKNOWN` at each of the rising sizes.

    Every block is known at the last size. One that is known only there keeps those bytes.
    """
    laws = Laws(np.full(len(observed), UNPAIRED), np.zeros((len(observed), _TERMS)))
    laws.terms[:, CONSTANT] = observed[:, -1]
    known, waiting = observed != UNKNOWN, np.ones(len(observed), bool)
    while waiting.any():
        pattern = known[waiting.argmax()]
        rows = (known == pattern).all(axis=1)
        if pattern.sum() > 1:
            values = observed[rows][:, pattern].astype(float)
            laws.kind[rows], laws.terms[rows] = _fit(np.array(sizes, float)[pattern], values)
        waiting &= ~rows
    return laws


def _fit(sizes: np.ndarray, values: np.ndarray) -> Laws:
    """The simplest law that gives every value. A guess never falls as the size rises."""
    powers = sizes ** np.arange(_TERMS)[:, None]
    last = values[:, -1]
    slope = np.maximum((last - values[:, -2]) / (sizes[-1] - sizes[-2]), 0)
    line = _terms(last - slope * sizes[-1], slope)
    candidates = {
        power: _terms(*[0 * last] * power, last / powers[power, -1]) for power in range(_TERMS)
    }
    if len(sizes) > 2:
        candidates[LINE] = line
        # Any three values lie on a parabola, but a tensor's has a whole leading coefficient.
        earlier = (values[:, -2] - values[:, -3]) / (sizes[-2] - sizes[-3])
        square = np.maximum(np.rint(2 * (slope - earlier) / (sizes[-1] - sizes[-3])) / 2, 0)
        bend = _terms(square * sizes[-1] * sizes[-2], -square * (sizes[-1] + sizes[-2]), square)
        candidates[PARABOLA] = line + bend
    laws = Laws(np.full(len(values), GUESSED), line.copy())
    for kind, terms in reversed(candidates.items()):
        exact = np.isclose(terms @ powers, values, rtol=1e-14, atol=0.01).all(axis=1)
        laws.kind[exact], laws.terms[exact] = kind, terms[exact]
    return laws


def _terms(*coefficients: np.ndarray) -> np.ndarray:
    return np.pad(np.column_stack(coefficients), ((0, 0), (0, _TERMS - len(coefficients))))

"""Sums and maxima of whole numbers by group. `np.bincount` would round them to doubles."""

import numpy as np


def sums_by(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """For each group below `count`, the sum of its values."""
    sums = np.zeros(count, np.int64)
    np.add.at(sums, groups, values)
    return sums


def maxima_by(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """For each group below `count`, the largest of its values; 0 if it has none."""
    maxima = np.zeros(count, np.int64)
    np.maximum.at(maxima, groups, values)
    return maxima

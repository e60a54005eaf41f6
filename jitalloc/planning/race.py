"""What the threads of a search share: the best plan, the best bound, and when to stop."""

import threading
import time

import numpy as np

from jitalloc.planning.problem import Problem


class Race:
    """`offsets` is replaced and never changed, so that a thread can read it without the lock."""

    def __init__(self, problem: Problem, offsets: np.ndarray, capacity: int, deadline: float):
        self.problem, self.deadline = problem, deadline
        self.offsets, self.height = offsets, problem.height(offsets)
        self.bound = problem.bound()
        """No plan is lower than this."""
        self.stopped = False
        self._capacity = capacity
        self._lock = threading.Lock()
        # Every offset is a multiple of the unit, so few of the heights in between can occur.
        self._unit = int(np.gcd.reduce(problem.padded))
        self._paddings = np.unique(problem.padded - problem.size)

    @property
    def goal(self) -> int:
        """The height at which the search ends."""
        return max(self.bound, self._capacity)

    def over(self) -> bool:
        return self.stopped or self.height <= self.goal or time.monotonic() >= self.deadline

    def ceiling(self, height: int) -> int:
        """The highest that padding can reach in a plan of that height."""
        return (height + int(self._paddings[-1])) // self._unit * self._unit

    def rule_out(self, height: int) -> None:
        """Raise the bound, since no plan of this height or less exists."""
        possible = height + 1 + int(((-height - 1 - self._paddings) % self._unit).min())
        with self._lock:
            self.bound = max(self.bound, possible)

    def offer(self, offsets: np.ndarray) -> bool:
        """Keep a plan if it is lower than the best, and say whether it is."""
        height = self.problem.height(offsets)
        with self._lock:
            if height >= self.height:
                return False
            self.offsets, self.height = offsets, height
            return True

    def move(self, seen: np.ndarray, nearby: np.ndarray, rows: np.ndarray, new: np.ndarray) -> bool:
        """Give the buffers `rows` the offsets `new`, and return whether that was done.

        It is not done if another thread has moved a `nearby` buffer from its offset in `seen`.
        """
        with self._lock:
            if ((self.offsets != seen) & nearby).any():
                return False
            offsets = self.offsets.copy()
            offsets[rows] = new
            self.offsets, self.height = offsets, self.problem.height(offsets)
            return True

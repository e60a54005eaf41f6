"""Reuses the numbers of threads that have ended. A thread is taken to end at its last call."""

import numpy as np


def hand_on(stream: np.ndarray) -> np.ndarray:
    """The column renumbered from 0. A new thread takes the number of the last one to have ended.

    That is how glibc reuses an ended thread's arena. The first thread is taken never to end.
    """
    _, first, thread = np.unique(stream, return_index=True, return_inverse=True)
    last = np.zeros_like(first)
    np.maximum.at(last, thread, np.arange(len(stream)))
    last[thread[:1]] = len(stream)
    numbers, spare, used = np.zeros(len(first), np.int64), list[int](), 0
    for at in np.argsort(np.concatenate([first, last]), kind="stable").tolist():
        if at >= len(first):
            spare.append(numbers[at - len(first)])
        elif spare:
            numbers[at] = spare.pop()
        else:
            numbers[at], used = used, used + 1
    return numbers[thread]

"""A checksum as quick as a read of memory; those of `zlib` and `hashlib` take longer than swap."""

import numpy as np

from jitalloc.compiled.jit import entry, inlined

_STEP, _SALT = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)
_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)


def checksum(data: np.ndarray) -> tuple[np.uint64, bytes]:
    """Tells versions of some bytes apart, unless they were crafted to collide."""
    summed = len(data) - len(data) % 32
    quarters = np.frombuffer(data[:summed].data, np.uint64).reshape(4, -1)
    return _sum_of_hashes(*quarters), data[summed:].tobytes()


@inlined
def _mixed(word: np.uint64) -> np.uint64:
    """Adds the product of the word's halves, since every vector unit can multiply 32 bits."""
    return word + (word & _LOW) * (word >> _HALF)


@inlined
def _hashed(word: np.uint64, key: np.uint64) -> np.uint64:
    return _mixed(_mixed(word ^ key) ^ _SALT)


@entry
def _sum_of_hashes(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> np.uint64:
    """Reads the four quarters side by side, which memory serves more quickly than one stream."""
    total = key = np.uint64(0)
    for at in range(len(a)):
        key += _STEP
        total += _hashed(a[at], key) + _hashed(b[at], ~key)
        total += _hashed(c[at], key + _SALT) + _hashed(d[at], ~key + _SALT)
    return total

"""Random permutations that take no memory, and do not depend on any library's version."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 6


def mixed(x: NDArray[Any]) -> NDArray[Any]:
    """SplitMix64's finaliser: every bit of the result depends on every bit of x."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> 31))


def shuffled(start: int, stop: int, count: int, *key: int) -> NDArray[Any]:
    """Items `start` to `stop` of the permutation of `range(count)` that `key` picks.

    A Feistel network permutes all numbers of an even bit width. A result at or past `count` goes
    through the network again (cycle walking), which keeps it a permutation.
    """
    keys = np.frombuffer(hashlib.shake_256(repr(key).encode()).digest(8 * _ROUNDS), "<u8")
    if count <= 256:  # so few bits would mix poorly
        return np.argsort(mixed(np.arange(count, dtype=np.uint64) + keys[0]))[start:stop]
    half = -(-(count - 1).bit_length() // 2)
    mask = (1 << half) - 1
    items = np.arange(start, stop, dtype=np.uint64)
    outside = np.arange(len(items))
    while len(outside):
        left, right = items[outside] >> half, items[outside] & mask
        for round_key in keys:
            left, right = right, left ^ (mixed(right + round_key) & mask)
        items[outside] = (left << half) | right
        outside = outside[items[outside] >= count]
    return items.astype(np.int64)

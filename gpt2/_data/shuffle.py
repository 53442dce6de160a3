"""The order of rows: shuffling them, and mixing those of several inputs for `--data-weights`.

Both take no memory, and depend on no library's version: a row's number alone decides what it is.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, Protocol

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


_PRECISION = 2**24  # about the sum of the integer shares; integers keep rounding from drifting


def whole_shares(weights: Sequence[float]) -> list[int]:
    """The weights as integers in the same proportions."""
    fractions = [weight / max(weights) for weight in weights]
    return [max(round(each / sum(fractions) * _PRECISION), 1) for each in fractions]


def rows_of_each(rows: int, shares: Sequence[int]) -> list[int]:
    """How many of the mix's first rows come from each source."""
    counts = []
    for index, share in enumerate(shares):
        counts.append(rows * share // sum(shares[index:]))
        rows -= counts[-1]
    return counts


class Rows(Protocol):
    """An endless list of rows."""

    def rows(self, start: int, count: int) -> NDArray[Any]: ...


def rows_of_mix(
    loaders: Sequence[Rows], shares: Sequence[int], start: int, count: int
) -> NDArray[Any]:
    """Rows `start` to `start + count` of a list that draws on loaders in proportion to `shares`.

    Of the first n rows, the first loader gives n * share, rounded down. The remaining rows go to
    the other loaders by the same rule. So a row's number alone decides where it comes from.
    """
    if len(loaders) == 1:
        return loaders[0].rows(start, count)
    rows = np.empty((count, *loaders[0].rows(0, 0).shape[1:]), np.int32)
    open_places = np.arange(count)
    for index, (loader, share) in enumerate(zip(loaders, shares, strict=True)):
        total = sum(shares[index:])
        first, carried = divmod(start * share, total)
        # A row is this source's if it takes the source's count to the next whole number.
        counts = (carried + share * np.arange(len(open_places) + 1)) // total
        is_taken = np.diff(counts) > 0
        rows[open_places[is_taken]] = loader.rows(first, int(counts[-1]))
        open_places, start = open_places[~is_taken], start - first
    return rows

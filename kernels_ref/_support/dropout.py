"""Dropout's masks. A mask is never stored: whoever needs it works it out again.

Whether an element is kept is a hash of a seed, of the element's line and of its column. In the
residual stream each row of the batch has a seed, and a line is a token. In attention each head of
each row has one, a line is a query, and a column is a key.

The hash is Chris Wellons's lowbias32. Lines and columns go through all of it, and each element
through only its two multiplications, which is what makes it cheap.
"""

import numpy as np

from kernels_ref._support.blocks import Array

_GOLDEN, _FIRST, _SECOND = np.uint32(0x9E3779B9), np.uint32(0x7FEB352D), np.uint32(0x846CA68B)


def _multiplied(bits: Array) -> Array:
    bits *= _FIRST
    bits ^= bits >> 15
    bits *= _SECOND
    return bits


def _hashed(bits: Array) -> Array:
    bits = _multiplied(bits ^ (bits >> 16))
    return np.asarray(bits ^ (bits >> 16))


def is_kept(seeds: Array, lines: Array, columns: Array, rate: float) -> Array:
    """Whether dropout keeps each element. The three arrays of integers are broadcast together."""
    if not 0 <= rate < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {rate}")
    line_bits = _hashed(seeds.astype(np.uint32) + lines.astype(np.uint32) * _GOLDEN)
    column_bits = _hashed(columns.astype(np.uint32) + _GOLDEN)
    return np.asarray(_multiplied(line_bits ^ column_bits) >= int(rate * 2**32))


def drop(x_NC: Array, rows: slice, N: int, seeds_B: Array | None, rate: float) -> Array:
    """Dropout in place, on these `rows` of a stream of N. With no seeds it does nothing."""
    if seeds_B is not None:
        batch_rows_N1, times_N1 = np.divmod(np.arange(N)[rows, None], N // len(seeds_B))
        x_NC *= is_kept(seeds_B[batch_rows_N1], times_N1, np.arange(x_NC.shape[1]), rate)
        x_NC *= 1 / (1 - rate)
    return x_NC

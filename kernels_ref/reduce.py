"""Sums of vectors."""

import numpy as np

from kernels_ref._support.blocks import Array, over_rows, quietly, store


@quietly()
def sum_squares(partials_P: Array, x_N: Array) -> None:
    """Overwrite `partials_P` with numbers that add up to the sum of the squares of `x_N`."""
    partials_P[...] = 0
    partials_P[0] = sum(over_rows(lambda part: float(np.dot(x_N[part], x_N[part])), x_N))


@quietly()
def total(
    out_1: Array, x_N: Array, scale: float = 1.0, accumulate: bool = False,
    *, count_1: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite, or add to, `out_1` with `scale * sum(x_N) / count`.

    `count_1` is an int32. Where it is None or 0, nothing is divided.
    """
    count = 1 if count_1 is None else max(count_1.item(), 1)
    store(out_1, scale / count * x_N.sum(dtype=np.float64), accumulate)

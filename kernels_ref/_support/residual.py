"""The sum that ends a branch, which the norms fuse and `add_branch` does alone."""

import numpy as np

from kernels_ref._support.blocks import Array
from kernels_ref._support.dropout import drop


def add_rows(
    stream_NC: Array, residual_NC: Array, branch_NC: Array, bias_C: Array | None, rows: slice,
    seeds_B: Array | None, dropout: float,
) -> Array:  # fmt: skip
    """`add_branch` on some of the rows, which it returns."""
    if seeds_B is None:
        np.add(residual_NC[rows], branch_NC[rows], out=stream_NC[rows])
        if bias_C is not None:
            stream_NC[rows] += bias_C
    else:
        added = branch_NC[rows] + (0 if bias_C is None else bias_C)
        drop(added, rows, len(stream_NC), seeds_B, dropout)
        np.add(residual_NC[rows], added, out=stream_NC[rows])
    return stream_NC[rows]

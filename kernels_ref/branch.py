"""Adding a branch and its bias to the residual stream, where no norm follows to fuse that."""

import numpy as np

from kernels_ref._support.blocks import Array, column_sums, over_rows, quietly, store, store_sum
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


def add_branch(
    stream_NC: Array, residual_NC: Array, branch_NC: Array, bias_C: Array | None,
    *, dropout: float = 0.0, seeds_B: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite `stream_NC` with residual + dropout(branch + bias). No seeds mean no dropout."""

    def block(rows: slice) -> None:
        add_rows(stream_NC, residual_NC, branch_NC, bias_C, rows, seeds_B, dropout)

    over_rows(block, stream_NC)


@quietly()
def bias_backward(dbias_C: Array, dout_NC: Array, *, accumulate: bool) -> None:
    """Overwrite, or add to, `dbias_C` with the column sums of `dout_NC`."""
    store(dbias_C, np.sum(over_rows(lambda rows: dout_NC[rows].sum(0), dout_NC), 0), accumulate)


@quietly()
def dropout_backward(
    dbranch_NC: Array, dbias_C: Array | None, dstream_NC: Array, seeds_B: Array,
    *, dropout: float, accumulate: bool,
) -> None:  # fmt: skip
    """Overwrite `dbranch_NC` with dropout(dstream). `dbias_C` gets its column sums."""

    def block(rows: slice) -> Array:
        dbranch_NC[rows] = dstream_NC[rows]
        return column_sums(drop(dbranch_NC[rows], rows, len(dstream_NC), seeds_B, dropout))

    store_sum(dbias_C, over_rows(block, dstream_NC), accumulate)

"""Adding a branch and its bias to the residual stream, where no norm follows to fuse that."""

import numpy as np

from kernels_ref._support.blocks import Array, over_rows, quietly, store

__all__ = ["add_branch", "bias_backward"]


def add_branch(
    stream_NC: Array, residual_NC: Array, branch_NC: Array, bias_C: Array | None
) -> None:
    """Overwrite `stream_NC` with residual + branch + bias."""

    def block(rows: slice) -> None:
        np.add(residual_NC[rows], branch_NC[rows], out=stream_NC[rows])
        if bias_C is not None:
            stream_NC[rows] += bias_C

    over_rows(block, stream_NC)


@quietly()
def bias_backward(dbias_C: Array, dout_NC: Array, *, accumulate: bool) -> None:
    """Overwrite, or add to, `dbias_C` with the column sums of `dout_NC`."""
    store(dbias_C, np.sum(over_rows(lambda rows: dout_NC[rows].sum(0), dout_NC), 0), accumulate)

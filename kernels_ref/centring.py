"""Taking one row out of each row of a matrix. `gpt2/_model/centring.py` says why."""

import numpy as np

from kernels_ref._support.blocks import Array, quietly


@quietly()
def subtract_row(out_NC: Array, x_NC: Array, row_C: Array) -> None:
    """Overwrite `out_NC` with x - row."""
    np.subtract(x_NC, row_C, out=out_NC)

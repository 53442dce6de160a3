"""Rounding the head's matrix less its mean row. `gpt2/_model/centring.py` says why."""

from kernels_cpu._support.rows import block_count, rows_of
from kernels_cpu._support.threads import Array, kernel, tasks
from kernels_cpu._support.vectors import LANES, load, store


@kernel
def _subtract_row(worker: int, out_NC: Array, x_NC: Array, row_C: Array) -> None:
    N, C = x_NC.shape
    for block in tasks(worker, block_count(N, C)):
        for n in rows_of(block, N, C):
            for c in range(0, C, LANES):
                store(out_NC[n], c, load(x_NC[n], c) - load(row_C, c))


def subtract_row(out_NC: Array, x_NC: Array, row_C: Array) -> None:
    _subtract_row(out_NC, x_NC, row_C)

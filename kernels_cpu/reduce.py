"""The sum of an array's squares, in a fixed order."""

import numpy as np

from kernels_cpu._support.rows import MOST_BLOCKS, flat_block_count, starts_in
from kernels_cpu._support.threads import Array, kernel, scratch, tasks
from kernels_cpu._support.vectors import full, lane_sum, load

_RUN = 256  # vectors that are summed in fp32, before their sum joins one in fp64


@kernel
def _sum_squares(worker: int, partials_P: Array, x_N: Array) -> None:
    for block in tasks(worker, flat_block_count(len(x_N))):
        total, squares = 0.0, full(0.0)
        for count, n in enumerate(starts_in(block, len(x_N))):
            squares += load(x_N, n) * load(x_N, n)
            if count % _RUN == _RUN - 1:
                total, squares = total + lane_sum(squares), full(0.0)
        partials_P[block] = total + lane_sum(squares)


def sum_squares(partials_P: Array, x_N: Array) -> None:
    of_blocks = scratch("squares", np.float64, MOST_BLOCKS)
    of_blocks[:] = 0
    _sum_squares(of_blocks, x_N)
    partials_P[1:] = 0
    with np.errstate(over="ignore"):  # an infinite norm skips the update
        partials_P[0] = of_blocks.sum()

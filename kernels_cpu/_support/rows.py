"""Sharing out rows and flat arrays among tasks, and adding up the tasks' partial sums.

The blocks follow from the shapes alone, so no sum depends on the number of threads.
"""

import numpy as np

from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.threads import Array, kernel, scratch, tasks
from kernels_cpu._support.vectors import LANES, full, load, store

_LEAST_ELEMENTS = 1 << 14  # in a task; fewer would take less time than handing it to a thread
MOST_BLOCKS = 128


@inlined
def block_count(N: int, C: int) -> int:
    """Into how many blocks N rows of C elements are cut."""
    return max(min(N * C // _LEAST_ELEMENTS, N, MOST_BLOCKS), 1)


@inlined
def rows_of(block: int, N: int, C: int) -> range:
    count = block_count(N, C)
    return range(block * N // count, (block + 1) * N // count)


@inlined
def starts_in(block: int, N: int) -> range:
    """Where each vector of one block of a flat array starts."""
    vectors = -(-N // LANES)
    count = block_count(vectors, LANES)
    return range(block * vectors // count * LANES, (block + 1) * vectors // count * LANES, LANES)


@inlined
def flat_block_count(N: int) -> int:
    return block_count(-(-N // LANES), LANES)


def partial_sums(name: str, rows_NC: Array, wanted: Array | None) -> Array:
    """A row for each block's column sums, of no width if they are not `wanted`."""
    N, C = rows_NC.shape
    blocks = block_count.py_func(N, C)  # type: ignore[attr-defined]
    return scratch(name, np.float32, blocks, 0 if wanted is None else C)


@inlined
def add_to(sums_C: Array, c: int, x: Array, is_first: bool) -> None:
    """Add a vector to a block's column sums, if those are wanted."""
    if len(sums_C):
        store(sums_C, c, x if is_first else load(sums_C, c) + x)


@kernel
def _sum_rows(worker: int, out_C: Array, x_NC: Array, accumulate: bool) -> None:
    (N, C), width = x_NC.shape, 16 * LANES
    for task in tasks(worker, -(-C // width)):
        out = out_C[task * width : (task + 1) * width]
        for top in range(0, N, 8):  # eight rows at a time spare most of the loads of `out`
            for c in range(0, len(out), LANES):
                total = load(out, c) if accumulate or top > 0 else full(0.0)
                for n in range(top, min(top + 8, N)):
                    total += load(x_NC[n], task * width + c)
                store(out, c, total)


def sum_rows(out_C: Array | None, x_NC: Array, accumulate: bool) -> None:
    """Overwrite, or add to, the fp32 `out_C` with the column sums of `x_NC`. It may be None."""
    if out_C is not None:
        _sum_rows(out_C, x_NC, accumulate)

"""A branch's end: its addition where no norm follows, and its bias's and dropout's backward."""

import numpy as np

from kernels_cpu._support.dropout import dropped, threshold_for
from kernels_cpu._support.rows import add_to, block_count, partial_sums, rows_of, sum_rows
from kernels_cpu._support.threads import Array, kernel, nothing, or_nothing, tasks
from kernels_cpu._support.vectors import LANES, load, store

_FEW_ROWS = 128


@kernel
def _add_branch(
    worker: int, stream_NC: Array, residual_NC: Array, branch_NC: Array, bias_C: Array,
    seeds_B: Array, threshold: int,
) -> None:  # fmt: skip
    N, C = stream_NC.shape
    for block in tasks(worker, block_count(N, C)):
        for n in rows_of(block, N, C):
            for c in range(0, C, LANES):
                added = load(branch_NC[n], c)
                if len(bias_C):
                    added += load(bias_C, c)
                added = dropped(added, seeds_B, n, N, c, threshold)
                store(stream_NC[n], c, load(residual_NC[n], c) + added)


@kernel
def _branch_backward(
    worker: int, dbranch_NC: Array, dbiases_PC: Array, dstream_NC: Array, seeds_B: Array,
    threshold: int,
) -> None:  # fmt: skip
    N, C = dstream_NC.shape
    for block in tasks(worker, block_count(N, C)):
        rows = rows_of(block, N, C)
        for n in rows:
            for c in range(0, C, LANES):
                dbranch = dropped(load(dstream_NC[n], c), seeds_B, n, N, c, threshold)
                if len(dbranch_NC):
                    store(dbranch_NC[n], c, dbranch)
                add_to(dbiases_PC[block], c, dbranch, n == rows.start)


def add_branch(
    stream_NC: Array, residual_NC: Array, branch_NC: Array, bias_C: Array | None,
    *, dropout: float = 0.0, seeds_B: Array | None = None,
) -> None:  # fmt: skip
    _add_branch(
        stream_NC, residual_NC, branch_NC, or_nothing(bias_C, stream_NC.dtype),
        or_nothing(seeds_B, np.int32), threshold_for(seeds_B, dropout),
    )  # fmt: skip


def bias_backward(dbias_C: Array, dout_NC: Array, *, accumulate: bool) -> None:
    if len(dout_NC) > _FEW_ROWS:  # the threads share out the rows first, and then the columns
        partials_PC = partial_sums("partials", dout_NC, dbias_C)
        _branch_backward(nothing(dout_NC.dtype, 2), partials_PC, dout_NC, nothing(np.int32), 0)
        dout_NC = partials_PC
    sum_rows(dbias_C, dout_NC, accumulate)


def dropout_backward(
    dbranch_NC: Array, dbias_C: Array | None, dstream_NC: Array, seeds_B: Array,
    *, dropout: float, accumulate: bool,
) -> None:  # fmt: skip
    partials_PC = partial_sums("partials", dstream_NC, dbias_C)
    _branch_backward(dbranch_NC, partials_PC, dstream_NC, seeds_B, threshold_for(seeds_B, dropout))
    sum_rows(dbias_C, partials_PC, accumulate)

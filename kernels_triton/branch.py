"""Adding a branch and its bias to the residual stream, where no norm follows to fuse that.

That is at the end of a pipeline stage, and inside a block with a parallel residual. Memory limits
both directions. The way back through a branch's dropout shares a pass with its bias's gradient.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.dropout import checked_rate, dropped, row_length
from kernels_triton._support.launch import Sizes, count_tiles, kernel, scratch, take_programs
from kernels_triton._support.sum_rows import sum_rows


@kernel
def _add_branch(
    stream: tl.tensor, residual: tl.tensor, branch: tl.tensor, bias: tl.tensor, seeds: tl.tensor,
    N: tl.tensor, T: tl.tensor,
    C: tl.constexpr, DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (C + COLUMNS - 1) // COLUMNS
    rows = ((tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < N) & (columns < C)
    at = rows * C + columns
    x = tl.load(branch + at, mask).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, columns < C).to(tl.float32)
    x = dropped(x, seeds, rows, columns, N, T, DROPOUT)
    tl.store(stream + at, tl.load(residual + at, mask).to(tl.float32) + x, mask)


@kernel
def _bias_backward(
    partials: tl.tensor, dbranch: tl.tensor, dout: tl.tensor, seeds: tl.tensor, N: tl.tensor,
    T: tl.tensor, C: tl.constexpr, DROPOUT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    part = tl.program_id(1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for block in range(part, tl.cdiv(N, ROWS), tl.num_programs(1)):
        rows = (tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        mask = (rows < N) & (columns < C)[None, :]
        at = rows * C + columns[None, :]
        x = tl.load(dout + at, mask, other=0.0).to(tl.float32)
        if dbranch is not None:
            x = dropped(x, seeds, rows, columns[None, :], N, T, DROPOUT)
            tl.store(dbranch + at, x, mask)
        sums += x
    tl.store(partials + part * C + columns, tl.sum(sums, 0), columns < C)


def add_branch(
    stream_NC: Tensor, residual_NC: Tensor, branch_NC: Tensor, bias_C: Tensor | None,
    *, dropout: float = 0.0, seeds_B: Tensor | None = None,
) -> None:  # fmt: skip
    """Overwrite `stream_NC` with residual + dropout(branch + bias). No seeds mean no dropout."""
    sizes = Sizes().check(
        stream_NC.dtype, stream_NC=stream_NC, residual_NC=residual_NC, branch_NC=branch_NC,
        bias_C=bias_C,
    )  # fmt: skip
    N, C, tile = sizes["N"], sizes["C"], tiles.choose("add_branch")
    _add_branch[(count_tiles(tile, N, C),)](
        stream_NC, residual_NC, branch_NC, bias_C, seeds_B, N, row_length(seeds_B, N), C,
        checked_rate(seeds_B, dropout), **tile,
    )  # fmt: skip


def _sum_columns(
    dbranch_NC: Tensor | None, dbias_C: Tensor | None, dout_NC: Tensor, seeds_B: Tensor | None,
    dropout: float, accumulate: bool,
) -> None:  # fmt: skip
    sizes = Sizes().check(dout_NC.dtype, dout_NC=dout_NC, dbranch_NC=dbranch_NC)
    sizes.check(torch.float32, dbias_C=dbias_C)
    N, C, tile = sizes["N"], sizes["C"], tiles.choose("bias_backward")
    across = triton.cdiv(C, tile["COLUMNS"])
    parts = take_programs(tile, triton.cdiv(N, tile["ROWS"]), across)
    partials_1PC = scratch("partials", 1, parts, C)
    _bias_backward[across, parts](
        partials_1PC, dbranch_NC, dout_NC, seeds_B, N, row_length(seeds_B, N), C,
        checked_rate(seeds_B, dropout), **tile,
    )  # fmt: skip
    if dbias_C is not None:
        sum_rows([dbias_C], partials_1PC, accumulate)


def bias_backward(dbias_C: Tensor, dout_NC: Tensor, *, accumulate: bool) -> None:
    """Overwrite, or add to, the fp32 `dbias_C` with the column sums of `dout_NC`."""
    _sum_columns(None, dbias_C, dout_NC, None, 0.0, accumulate)


def dropout_backward(
    dbranch_NC: Tensor, dbias_C: Tensor | None, dstream_NC: Tensor, seeds_B: Tensor,
    *, dropout: float, accumulate: bool,
) -> None:  # fmt: skip
    """Overwrite `dbranch_NC` with dropout(dstream). The fp32 `dbias_C` gets its column sums."""
    _sum_columns(dbranch_NC, dbias_C, dstream_NC, seeds_B, dropout, accumulate)

"""Adding a branch and its bias to the residual stream, where no norm follows to fuse that.

That is at the end of a pipeline stage, and inside a block with a parallel residual. Memory limits
both directions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import device, tiles
from kernels_triton._support.launch import Sizes, kernel, scratch
from kernels_triton._support.sum_rows import sum_rows

__all__ = ["add_branch", "bias_backward"]


@kernel
def _add_branch(
    stream: tl.tensor, residual: tl.tensor, branch: tl.tensor, bias: tl.tensor, N: tl.tensor,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (C + COLUMNS - 1) // COLUMNS
    rows = ((tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < N) & (columns < C)
    at = rows * C + columns
    x = tl.load(residual + at, mask).to(tl.float32) + tl.load(branch + at, mask).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, columns < C).to(tl.float32)
    tl.store(stream + at, x, mask)


@kernel
def _bias_backward(
    partials: tl.tensor, dout: tl.tensor, N: tl.tensor,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    part = tl.program_id(1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for block in range(part, tl.cdiv(N, ROWS), tl.num_programs(1)):
        rows = (tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        mask = (rows < N) & (columns < C)[None, :]
        sums += tl.load(dout + rows * C + columns[None, :], mask, other=0.0).to(tl.float32)
    tl.store(partials + part * C + columns, tl.sum(sums, 0), columns < C)


def add_branch(
    stream_NC: Tensor, residual_NC: Tensor, branch_NC: Tensor, bias_C: Tensor | None
) -> None:
    """Overwrite `stream_NC` with residual + branch + bias."""
    sizes = Sizes().check(
        stream_NC.dtype, stream_NC=stream_NC, residual_NC=residual_NC, branch_NC=branch_NC,
        bias_C=bias_C,
    )  # fmt: skip
    tile = tiles.choose("add_branch")
    programs = triton.cdiv(sizes["N"], tile["ROWS"]) * triton.cdiv(sizes["C"], tile["COLUMNS"])
    _add_branch[(programs,)](
        stream_NC, residual_NC, branch_NC, bias_C, sizes["N"], sizes["C"], **tile
    )


def bias_backward(dbias_C: Tensor, dout_NC: Tensor, *, accumulate: bool) -> None:
    """Overwrite, or add to, the fp32 `dbias_C` with the column sums of `dout_NC`."""
    sizes = Sizes().check(dout_NC.dtype, dout_NC=dout_NC).check(torch.float32, dbias_C=dbias_C)
    tile = tiles.choose("bias_backward")
    across = triton.cdiv(sizes["C"], tile["COLUMNS"])
    resident = device.current().processors * tile.pop("programs_per_processor")
    parts = min(max(resident // across, 1), triton.cdiv(sizes["N"], tile["ROWS"]))
    partials_1PC = scratch("partials", 1, parts, sizes["C"])
    _bias_backward[across, parts](partials_1PC, dout_NC, sizes["N"], sizes["C"], **tile)
    sum_rows([dbias_C], partials_1PC, accumulate)

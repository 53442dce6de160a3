"""Taking one row out of each row of an fp32 matrix, before rounding it. Memory limits it."""

import torch
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, count_tiles, kernel


@kernel
def _subtract_row(
    out: tl.tensor, x: tl.tensor, row: tl.tensor, N: tl.tensor,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (C + COLUMNS - 1) // COLUMNS
    rows = ((tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    at, mask = rows * C + columns, (rows < N) & (columns < C)
    tl.store(out + at, tl.load(x + at, mask) - tl.load(row + columns, columns < C), mask)


def subtract_row(out_NC: Tensor, x_NC: Tensor, row_C: Tensor) -> None:
    """Overwrite `out_NC`, of any type, with the difference of the fp32 `x_NC` and `row_C`."""
    sizes = Sizes().check(out_NC.dtype, out_NC=out_NC).check(torch.float32, x_NC=x_NC, row_C=row_C)
    tile = tiles.choose("subtract_row")
    _subtract_row[(count_tiles(tile, *x_NC.shape),)](
        out_NC, x_NC, row_C, sizes["N"], sizes["C"], **tile
    )

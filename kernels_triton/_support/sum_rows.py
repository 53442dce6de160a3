"""The second launch of a sum in a fixed order: adding up the programs' partial sums."""

import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import kernel


@triton.jit
def _store_sum(out: tl.tensor, columns: tl.tensor, mask: tl.tensor, sums: tl.tensor,
               ACCUMULATE: tl.constexpr) -> None:  # fmt: skip
    if ACCUMULATE:
        sums += tl.load(out + columns, mask)
        tl.debug_barrier()  # several warps hold each column, and all must read it before one writes
    tl.store(out + columns, sums, mask)


@kernel
def _sum_rows(
    first: tl.tensor, second: tl.tensor, partials: tl.tensor, parts: tl.tensor,
    WIDTH: tl.constexpr, ACCUMULATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    which = tl.program_id(1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    partials += which.to(tl.int64) * parts * WIDTH
    tile = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, parts, ROWS):
        rows = (start + tl.arange(0, ROWS))[:, None]
        at = rows.to(tl.int64) * WIDTH + columns[None, :]
        tile += tl.load(partials + at, (rows < parts) & inside[None, :], other=0.0).to(tl.float32)
    sums = tl.sum(tile, 0)
    _store_sum(first, columns, inside & (which == 0), sums, ACCUMULATE)
    if second is not None:
        _store_sum(second, columns, inside & (which == 1), sums, ACCUMULATE)


def sum_rows(outs: list[Tensor], partials_KPC: Tensor, accumulate: bool) -> None:
    """Overwrite, or add to, each of one or two vectors with the column sums of its matrix."""
    count, parts, width = partials_KPC.shape
    first, second = [*outs, None][:2]
    tile = tiles.choose("sum_rows", "flat" if width >= 64 * parts else "tall")
    _sum_rows[triton.cdiv(width, tile["COLUMNS"]), count](
        first, second, partials_KPC, parts, width, accumulate, **tile
    )

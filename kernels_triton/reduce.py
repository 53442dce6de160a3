"""Sums in a fixed order. Programs leave fp32 partial sums, and a second launch adds those up.

Atomics would save that launch, but they add in arrival order, so no two runs would agree.
"""

import torch
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, kernel


@kernel
def _sum_squares(partials: tl.tensor, x: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    squares = tl.zeros([BLOCK], tl.float32)
    blocks = tl.cdiv(tl.cast(count, tl.int64), BLOCK)  # rounding up can pass 2^31
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + at, at < count, other=0.0)
        squares += values * values
    tl.store(partials + tl.program_id(0), tl.sum(squares))


@kernel
def _total(
    out: tl.tensor, x: tl.tensor, count: tl.tensor, scale: tl.tensor, divisor: tl.tensor,
    ACCUMULATE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.load(x + at, at < count, other=0.0)
    if divisor is not None:  # a plain `/` may be two units off in the last place
        scale = tl.div_rn(
            tl.cast(scale, tl.float32), tl.maximum(tl.load(divisor), 1).to(tl.float32)
        )
    result = tl.sum(sums) * scale
    if ACCUMULATE:
        result += tl.load(out)
        tl.debug_barrier()  # every warp reads the total, and all must do so before one writes
    tl.store(out, result)


def sum_squares(partials_P: Tensor, x_N: Tensor) -> None:
    """Overwrite `partials_P` with numbers that add up to the sum of the squares of `x_N`."""
    sizes = Sizes().check(torch.float32, partials_P=partials_P, x_N=x_N)
    _sum_squares[(sizes["P"],)](partials_P, x_N, sizes["N"], **tiles.choose("sum_squares"))


def total(
    out_1: Tensor, x_N: Tensor, scale: float = 1.0, accumulate: bool = False,
    *, count_1: Tensor | None = None,
) -> None:  # fmt: skip
    """Overwrite, or add to, `out_1` with `scale * sum(x_N) / count`.

    `count_1` is an int32. Where it is None or 0, nothing is divided. One program does it all, so
    this is for short vectors.
    """
    sizes = Sizes().check(torch.float32, out_1=out_1, x_N=x_N).check(torch.int32, count_1=count_1)
    _total[(1,)](out_1, x_N, sizes["N"], float(scale), count_1, accumulate, **tiles.choose("total"))

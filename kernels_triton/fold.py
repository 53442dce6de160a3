"""Folding a norm's gain and shift into the linear layer that follows it.

    folded_weight = weight * gain        folded_bias = bias + weight @ shift

Each direction is one pass over the weight, and memory limits both. The shift and the bias may each
be None. If both are, so is the folded bias.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, kernel, scratch
from kernels_triton._support.sum_rows import sum_rows

__all__ = ["fold_backward", "fold_forward"]


@kernel
def _fold_forward(
    folded_weight: tl.tensor, folded_bias: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    gain: tl.tensor, shift: tl.tensor, F: tl.tensor,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    shifted = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, C, COLUMNS):
        columns = (start + tl.arange(0, COLUMNS))[None, :]
        at, mask = rows[:, None] * C + columns, (rows < F)[:, None] & (columns < C)
        w = tl.load(weight + at, mask, other=0.0).to(tl.float32)
        tl.store(folded_weight + at, w * tl.load(gain + columns, columns < C).to(tl.float32), mask)
        if shift is not None:
            shifted += w * tl.load(shift + columns, columns < C, other=0.0).to(tl.float32)
    if folded_bias is not None:
        sums = tl.sum(shifted, 1)
        if bias is not None:
            sums += tl.load(bias + rows, rows < F).to(tl.float32)
        tl.store(folded_bias + rows, sums, rows < F)


@kernel
def _fold_backward(
    dweight: tl.tensor, partials: tl.tensor, dfolded_weight: tl.tensor, dfolded_bias: tl.tensor,
    weight: tl.tensor, gain: tl.tensor, shift: tl.tensor, F: tl.tensor,
    C: tl.constexpr, ACCUMULATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    part = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows, inside = (part * ROWS + tl.arange(0, ROWS))[:, None], columns < C
    at, mask = rows * C + columns[None, :], (rows < F) & inside[None, :]
    w = tl.load(weight + at, mask, other=0.0).to(tl.float32)
    dfolded = tl.load(dfolded_weight + at, mask, other=0.0)
    dw = dfolded * tl.load(gain + columns, inside).to(tl.float32)[None, :]
    tl.store(partials + part * C + columns, tl.sum(dfolded * w, 0), inside)
    if shift is not None:
        dbias = tl.load(dfolded_bias + rows, rows < F, other=0.0)
        dw += dbias * tl.load(shift + columns, inside).to(tl.float32)[None, :]
        tl.store(partials + (tl.num_programs(0) + part) * C + columns, tl.sum(dbias * w, 0), inside)
    if ACCUMULATE:
        dw += tl.load(dweight + at, mask)
        tl.debug_barrier()  # several warps may hold an element: all read before one writes
    tl.store(dweight + at, dw, mask)


def fold_forward(
    folded_weight_FC: Tensor, folded_bias_F: Tensor | None,
    weight_FC: Tensor, bias_F: Tensor | None, gain_C: Tensor, shift_C: Tensor | None,
) -> None:  # fmt: skip
    """Overwrite the folded weight and bias."""
    sizes = Sizes().check(
        weight_FC.dtype, folded_weight_FC=folded_weight_FC, folded_bias_F=folded_bias_F,
        weight_FC=weight_FC, bias_F=bias_F, gain_C=gain_C, shift_C=shift_C,
    )  # fmt: skip
    tile = tiles.choose("fold_forward")
    _fold_forward[(triton.cdiv(sizes["F"], tile["ROWS"]),)](
        folded_weight_FC, folded_bias_F, weight_FC, bias_F, gain_C, shift_C, sizes["F"], sizes["C"],
        **tile,
    )  # fmt: skip


def fold_backward(
    dweight_FC: Tensor, dbias_F: Tensor | None, dgain_C: Tensor, dshift_C: Tensor | None,
    dfolded_weight_FC: Tensor, dfolded_bias_F: Tensor | None,
    weight_FC: Tensor, gain_C: Tensor, shift_C: Tensor | None, *, accumulate: bool,
) -> None:  # fmt: skip
    """Overwrite, or add to, the four fp32 gradients, given those of the folded weight and bias."""
    if (shift_C is None) != (dshift_C is None):
        raise ValueError("shift_C and dshift_C must be given together")
    if (dfolded_bias_F is None) != (dbias_F is None and shift_C is None):
        raise ValueError("dfolded_bias_F must be given if, and only if, there is a bias or a shift")
    sizes = Sizes().check(weight_FC.dtype, weight_FC=weight_FC, gain_C=gain_C, shift_C=shift_C)
    sizes.check(
        torch.float32, dweight_FC=dweight_FC, dbias_F=dbias_F, dgain_C=dgain_C, dshift_C=dshift_C,
        dfolded_weight_FC=dfolded_weight_FC, dfolded_bias_F=dfolded_bias_F,
    )  # fmt: skip
    tile, (F, C) = tiles.choose("fold_backward"), weight_FC.shape
    sums = [dgain_C] if dshift_C is None else [dgain_C, dshift_C]
    parts = triton.cdiv(F, tile["ROWS"])
    partials_KPC = scratch("partials", len(sums), parts, C)
    _fold_backward[parts, triton.cdiv(C, tile["COLUMNS"])](
        dweight_FC, partials_KPC, dfolded_weight_FC, dfolded_bias_F, weight_FC, gain_C, shift_C,
        F, C, accumulate, **tile,
    )  # fmt: skip
    sum_rows(sums, partials_KPC, accumulate)
    if dbias_F is not None and dfolded_bias_F is not None:
        (dbias_F.add_ if accumulate else dbias_F.copy_)(dfolded_bias_F)

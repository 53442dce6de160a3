"""Widening a frozen matrix that is stored in 4 to 16 bits a weight. The twin has the layout.

Memory limits it. BLAS then multiplies by the result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, count_tiles, kernel


@kernel
def _widen(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, offsets: tl.tensor, picked: tl.tensor,
    mean_row: tl.tensor, N: tl.tensor, F: tl.tensor, C: tl.constexpr, GROUPS: tl.constexpr,
    BITS: tl.constexpr, HALVED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (C + COLUMNS - 1) // COLUMNS
    rows = ((tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None, None]
    groups = tl.program_id(0) % ACROSS * (COLUMNS // 32) + tl.arange(0, COLUMNS // 32)
    groups, members = groups[None, :, None], tl.arange(0, 32)[None, None, :]
    sources = rows if picked is None else tl.load(picked + rows, rows < N, other=-1).to(tl.int64)
    is_there = (sources >= 0) & (sources < F) & (groups < GROUPS)
    at = sources * GROUPS + groups

    if BITS < 8:
        both = tl.load(codes + at * 4 * BITS + members % 16, is_there, other=0).to(tl.int32)
        x = tl.where(members < 16, both >> 4, (both & 15) - 8).to(tl.float32)
        for word in tl.static_range(4, BITS):
            eight = tl.load(codes + (at * BITS + word) * 4 + members // 8, is_there, other=0)
            x = 2 * x + ((eight.to(tl.int32) >> members % 8) & 1).to(tl.float32)
    else:
        x = tl.load(codes + at * 32 + members, is_there, other=0).to(tl.float32)
    own = 2 * at + members // 16 if HALVED else at
    if scales is not None:
        x *= tl.load(scales + own, is_there, other=0.0)
    if offsets is not None:
        x += tl.load(offsets + own, is_there, other=0.0)
    columns = groups * 32 + members
    if mean_row is not None:
        x += tl.load(mean_row + columns, is_there & (columns < C), other=0.0)
    tl.store(out + rows * C + columns, x, (rows < N) & (columns < C))


def widen(
    out_NC: Tensor, words_FW: Tensor, scales_FP: Tensor | None, offsets_FP: Tensor | None = None,
    *, bits: int, rows_N: Tensor | None = None, mean_row_C: Tensor | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_NC` with the matrix, or with its `rows_N`, plus any fp32 `mean_row_C`."""
    sizes = Sizes().check(out_NC.dtype, out_NC=out_NC)
    N, C, groups = sizes["N"], sizes["C"], triton.cdiv(sizes["C"], 32)
    is_halved = scales_FP is not None and scales_FP.shape[-1] == 2 * groups
    sizes.update(
        W=groups * bits, P=groups * (1 + is_halved), F=N if rows_N is None else len(words_FW)
    )
    sizes.check(torch.int32, words_FW=words_FW, rows_N=rows_N)
    sizes.check(torch.float32, scales_FP=scales_FP, offsets_FP=offsets_FP, mean_row_C=mean_row_C)
    codes, tile = words_FW.view(torch.bfloat16 if bits == 16 else torch.int8), tiles.choose("widen")
    _widen[(count_tiles(tile, N, C),)](
        out_NC, codes, scales_FP, offsets_FP, rows_N, mean_row_C, N, sizes["F"], C, groups, bits,
        is_halved, **tile,
    )  # fmt: skip

"""Layer normalisation, fused with the residual addition before it.

    stream = residual + dropout(branch + branch_bias)
    out = (stream - mean) * rstd * weight + bias

RMSNorm is the same with no mean and no bias: pass None for both.

Backward needs `stream`, `mean` and `rstd`. It adds to the residual stream's gradient in place, and
in the same pass sums the gradients of `weight` and `bias`. Since it holds the normalised row
anyway, it can write `out` again, which the model then need not keep. Memory limits both directions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import MAX_WIDTH, tiles
from kernels_triton._support.dropout import checked_rate, dropped, row_length
from kernels_triton._support.launch import Sizes, kernel, scratch, take_programs
from kernels_triton._support.sum_rows import sum_rows


@kernel
def _layernorm_forward(
    out: tl.tensor, means: tl.tensor, rstds: tl.tensor, stream: tl.tensor,
    residual: tl.tensor, branch: tl.tensor, branch_bias: tl.tensor,
    weight: tl.tensor, bias: tl.tensor, seeds: tl.tensor, N: tl.tensor, T: tl.tensor,
    eps: tl.tensor, C: tl.constexpr, DROPOUT: tl.constexpr,
    BLOCK_C: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, BLOCK_C)[None, :]
    mask = (rows < N)[:, None] & (columns < C)
    at = rows[:, None] * C + columns

    residual_tile = tl.load(residual + at, mask, other=0.0).to(tl.float32)
    x = residual_tile
    if seeds is not None:  # dropout acts on the branch and its bias alone
        x = tl.zeros_like(x)
    if branch is not None:
        x += tl.load(branch + at, mask, other=0.0).to(tl.float32)
    if branch_bias is not None:
        x += tl.load(branch_bias + columns, columns < C, other=0.0).to(tl.float32)
    if seeds is not None:
        x = residual_tile + dropped(x, seeds, rows[:, None], columns, N, T, DROPOUT)
    if branch is not None:
        # Normalise what is stored: backward and recomputation see only that.
        stored = x.to(stream.dtype.element_ty)
        tl.debug_barrier()  # `stream` may be `residual`, and narrow rows are held by several warps
        tl.store(stream + at, stored, mask)
        x = stored.to(tl.float32)

    if means is not None:
        mean = tl.sum(x, 1) / C
        x = tl.where(mask, x - mean[:, None], 0.0)
    rstd = tl.rsqrt(tl.sum(x * x, 1) / C + eps)
    y = x * rstd[:, None] * tl.load(weight + columns, columns < C).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + columns, columns < C).to(tl.float32)
    tl.store(out + at, y, mask)
    if means is not None:
        tl.store(means + rows, mean, rows < N)
    tl.store(rstds + rows, rstd, rows < N)


@kernel
def _layernorm_backward(
    dstream: tl.tensor, partials: tl.tensor, out: tl.tensor, dout: tl.tensor, stream: tl.tensor,
    means: tl.tensor, rstds: tl.tensor, weight: tl.tensor, bias: tl.tensor, N: tl.tensor,
    C: tl.constexpr, ADD: tl.constexpr, WEIGHT: tl.constexpr, BIAS: tl.constexpr,
    NARROW: tl.constexpr, BLOCK_C: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`WEIGHT` and `BIAS` say which gradients are wanted."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    columns = tl.arange(0, BLOCK_C)
    gain = tl.load(weight + columns, columns < C, other=0.0).to(tl.float32)[None, :]
    shift = 0.0
    if bias is not None:
        shift = tl.load(bias + columns, columns < C, other=0.0).to(tl.float32)[None, :]
    dweight = tl.zeros([BLOCK_C], tl.float32)
    dbias = tl.zeros([BLOCK_C], tl.float32)

    for block in tl.range(program, tl.cdiv(N, ROWS), programs, num_stages=STAGES):
        rows = (tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        mask = (rows < N) & (columns < C)[None, :]
        at = rows * C + columns[None, :]
        dy = tl.load(dout + at, mask, other=0.0).to(tl.float32)
        x = tl.load(stream + at, mask, other=0.0).to(tl.float32)
        dx = tl.zeros([ROWS, BLOCK_C], tl.float32)
        if ADD:
            dx = tl.load(dstream + at, mask, other=0.0).to(tl.float32)
        rstd = tl.load(rstds + rows, rows < N, other=0.0)
        if means is not None:
            x -= tl.load(means + rows, rows < N, other=0.0)
        normed = x * rstd
        if out is not None:
            tl.store(out + at, normed * gain + shift, mask)

        # dx = rstd * (dnormed - mean(dnormed) - normed * mean(dnormed * normed))
        dnormed = dy * gain
        along = tl.sum(dnormed * normed, 1, keep_dims=True) / C
        if means is not None:
            dnormed -= tl.sum(dnormed, 1, keep_dims=True) / C
        dx += rstd * (dnormed - normed * along)
        if NARROW:  # several warps hold each element, and all must read it before one writes
            tl.debug_barrier()
        tl.store(dstream + at, dx, mask)
        if WEIGHT:
            dweight += tl.sum(dy * normed, 0)
        if BIAS:
            dbias += tl.sum(dy, 0)

    sums = partials + program.to(tl.int64) * C + columns
    plane = programs.to(tl.int64) * C
    if WEIGHT:
        tl.store(sums, dweight, columns < C)
        sums += plane
    if BIAS:
        tl.store(sums, dbias, columns < C)


def _checked_tile(
    name: str, sizes: Sizes, dtype: torch.dtype, weight: Tensor, bias: Tensor | None
) -> tiles.Tile:
    """Check that the weight and bias have the rows' type or are both fp32, and choose the tile."""
    sizes.check(
        torch.float32 if weight.dtype == torch.float32 else dtype, weight_C=weight, bias_C=bias
    )
    if sizes["C"] > MAX_WIDTH:
        raise ValueError(f"layernorm takes widths up to {MAX_WIDTH}, not {sizes['C']}")
    block = triton.next_power_of_2(sizes["C"])
    facts = f"c{max(block, 256)}", tiles.load(sizes["N"]), f"{8 * dtype.itemsize}bit"
    return tiles.choose(name, *facts) | {"BLOCK_C": block}


def layernorm_forward(
    out_NC: Tensor, mean_N: Tensor | None, rstd_N: Tensor,
    residual_NC: Tensor, weight_C: Tensor, bias_C: Tensor | None,
    *, eps: float, stream_NC: Tensor | None = None,
    branch_NC: Tensor | None = None, branch_bias_C: Tensor | None = None,
    dropout: float = 0.0, seeds_B: Tensor | None = None,
) -> None:  # fmt: skip
    """Overwrite `out_NC` and the fp32 statistics with the norm of `residual_NC`.

    With a branch, first overwrite `stream_NC` with residual + branch + any branch bias, and
    normalise that. `stream_NC` may be `residual_NC`. With `seeds_B`, what is added has dropout.
    """
    if (stream_NC is None) != (branch_NC is None):
        raise ValueError("stream_NC and branch_NC must be given together")
    if branch_NC is None and branch_bias_C is not None:
        raise ValueError("branch_bias_C must be given together with branch_NC")
    sizes = Sizes().check(
        out_NC.dtype, out_NC=out_NC, residual_NC=residual_NC,
        stream_NC=stream_NC, branch_NC=branch_NC, branch_bias_C=branch_bias_C,
    ).check(torch.float32, mean_N=mean_N, rstd_N=rstd_N)  # fmt: skip
    tile = _checked_tile("layernorm_forward", sizes, out_NC.dtype, weight_C, bias_C)
    _layernorm_forward[(triton.cdiv(sizes["N"], tile["ROWS"]),)](
        out_NC, mean_N, rstd_N, stream_NC, residual_NC, branch_NC, branch_bias_C, weight_C, bias_C,
        seeds_B, sizes["N"], row_length(seeds_B, sizes["N"]), float(eps), sizes["C"],
        checked_rate(seeds_B, dropout), **tile,
    )  # fmt: skip


def layernorm_backward(
    dstream_NC: Tensor, dweight_C: Tensor | None, dbias_C: Tensor | None,
    dout_NC: Tensor, stream_NC: Tensor, mean_N: Tensor | None, rstd_N: Tensor, weight_C: Tensor,
    *, add_to_stream: bool, accumulate: bool,
    out_NC: Tensor | None = None, bias_C: Tensor | None = None,
) -> None:  # fmt: skip
    """Overwrite `dstream_NC` with the input's gradient, or add that to it if `add_to_stream`.

    The two fp32 vectors are overwritten, or added to if `accumulate`. The gradient of a frozen
    parameter is None. Any `out_NC` is overwritten as in forward, for which a norm that has a bias
    must pass it as `bias_C`.
    """
    has_bias = bias_C is not None or dbias_C is not None
    if (bias_C is not None) != (out_NC is not None and has_bias):
        raise ValueError("out_NC and bias_C must be given together, if the norm has a bias")
    sizes = Sizes().check(
        dout_NC.dtype, dstream_NC=dstream_NC, dout_NC=dout_NC, stream_NC=stream_NC, out_NC=out_NC,
    )  # fmt: skip
    sizes.check(torch.float32, dweight_C=dweight_C, dbias_C=dbias_C, mean_N=mean_N, rstd_N=rstd_N)
    tile = _checked_tile("layernorm_backward", sizes, dout_NC.dtype, weight_C, bias_C)
    programs = take_programs(tile, triton.cdiv(sizes["N"], tile["ROWS"]))
    # A barrier stops Triton from pipelining the loop, so only tiles that need one get it: those
    # with under 8 elements for each thread of a wave of 64.
    tile["NARROW"] = tile["ROWS"] * tile["BLOCK_C"] < 8 * 64 * tile["num_warps"]
    sums = [out for out in (dweight_C, dbias_C) if out is not None]
    partials_KPC = scratch("partials", max(len(sums), 1), programs, sizes["C"])
    _layernorm_backward[(programs,)](
        dstream_NC, partials_KPC, out_NC, dout_NC, stream_NC, mean_N, rstd_N, weight_C, bias_C,
        sizes["N"], sizes["C"], add_to_stream, dweight_C is not None, dbias_C is not None, **tile,
    )  # fmt: skip
    if sums:
        sum_rows(sums, partials_KPC, accumulate)

"""Bias and GELU: by default in the tanh form that GPT-2 was trained with, or else in the erf form.

    z = x + bias
    out = z * gate,  gate = (1 + tanh(sqrt(2/pi) * (z + 0.044715 z^3))) / 2
                or   gate = (1 + erf(z / sqrt(2))) / 2

Backward needs `x`, works in place and sums the bias gradient. Memory limits both.
`linear_gelu` and `swiglu` use `gelu` and `gelu_slope` on their own tiles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import device, tiles
from kernels_triton._support.launch import Sizes, count_tiles, kernel, scratch, take_programs
from kernels_triton._support.sum_rows import sum_rows


@triton.jit
def _gate(z: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    # Literals, since a global here would make Triton's cache key depend on the order of launches.
    inner = z * tl.fma(z * z, 0.7978845608028654 * 0.044715, 0.7978845608028654)  # sqrt(2 / pi)
    if FORM == "erf":
        gate = tl.fma(tl.erf(z * 0.7071067811865476), 0.5, 0.5)
    elif FORM == "fast tanh":
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, is_pure=True, pack=1
        )
        gate = tl.fma(tanh, 0.5, 0.5)
    else:
        gate = tl.sigmoid(2.0 * inner)
    return gate


@triton.jit
def gelu(z: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return z * _gate(z, FORM)


@triton.jit
def gelu_slope(z: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    gate = _gate(z, FORM)
    if FORM == "erf":  # gate' is the normal density
        slope = gate + z * tl.exp(-0.5 * z * z) * 0.3989422804014327
    else:  # gate = sigmoid(2 * inner), so gate' = gate * (1 - gate) * 2 * inner'
        rise = tl.fma(z * z, 6 * 0.7978845608028654 * 0.044715, 2 * 0.7978845608028654)
        slope = gate + (gate - gate * gate) * z * rise
    return slope


@kernel
def _gelu_forward(
    out: tl.tensor, x: tl.tensor, bias: tl.tensor, N: tl.tensor,
    F: tl.constexpr, FORM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    ACROSS: tl.constexpr = (F + COLUMNS - 1) // COLUMNS
    rows = ((tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < N) & (columns < F)
    z = tl.load(x + rows * F + columns, mask).to(tl.float32)
    if bias is not None:
        z += tl.load(bias + columns, columns < F).to(tl.float32)
    tl.store(out + rows * F + columns, gelu(z, FORM), mask)


@kernel
def _gelu_backward(
    grad: tl.tensor, partials: tl.tensor, x: tl.tensor, bias: tl.tensor, N: tl.tensor,
    F: tl.constexpr, FORM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    part = tl.program_id(1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    shift = 0.0
    if bias is not None:
        shift = tl.load(bias + columns, columns < F, other=0.0).to(tl.float32)[None, :]
    dbias = tl.zeros([ROWS, COLUMNS], tl.float32)
    for block in range(part, tl.cdiv(N, ROWS), tl.num_programs(1)):
        rows = (tl.cast(block, tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
        mask = (rows < N) & (columns < F)[None, :]
        at = rows * F + columns[None, :]
        z = tl.load(x + at, mask, other=0.0).to(tl.float32) + shift
        dz = tl.load(grad + at, mask, other=0.0).to(tl.float32) * gelu_slope(z, FORM)
        tl.store(grad + at, dz, mask)  # tiles outnumber threads, so each element has one owner
        dbias += dz
    if partials is not None:
        tl.store(partials + part * F + columns, tl.sum(dbias, 0), columns < F)


def form(dtype: torch.dtype, erf: bool) -> str:
    """NVIDIA's one-instruction tanh is good to 11 bits, which is enough for bf16 alone."""
    fast = dtype == torch.bfloat16 and device.current().capability >= 75
    return "erf" if erf else "fast tanh" if fast else "tanh"


def gelu_forward(out_NF: Tensor, x_NF: Tensor, bias_F: Tensor | None, *, erf: bool = False) -> None:
    """Overwrite `out_NF` with gelu(x + bias)."""
    sizes = Sizes().check(x_NF.dtype, out_NF=out_NF, x_NF=x_NF, bias_F=bias_F)
    tile = tiles.choose("gelu_forward")
    _gelu_forward[(count_tiles(tile, *x_NF.shape),)](
        out_NF, x_NF, bias_F, sizes["N"], sizes["F"], form(x_NF.dtype, erf), **tile
    )


def gelu_backward(
    grad_NF: Tensor, dbias_F: Tensor | None, x_NF: Tensor, bias_F: Tensor | None,
    *, accumulate: bool, erf: bool = False,
) -> None:  # fmt: skip
    """Turn `grad_NF` from the output's gradient into x's. Overwrite or add to fp32 `dbias_F`."""
    sizes = Sizes().check(x_NF.dtype, grad_NF=grad_NF, x_NF=x_NF, bias_F=bias_F)
    sizes.check(torch.float32, dbias_F=dbias_F)
    tile = tiles.choose("gelu_backward")
    across = triton.cdiv(sizes["F"], tile["COLUMNS"])
    parts = take_programs(tile, triton.cdiv(sizes["N"], tile["ROWS"]), across)
    partials_1PF = None if dbias_F is None else scratch("partials", 1, parts, sizes["F"])
    _gelu_backward[across, parts](
        grad_NF, partials_1PF, x_NF, bias_F, sizes["N"], sizes["F"], form(x_NF.dtype, erf), **tile
    )
    if dbias_F is not None and partials_1PF is not None:
        sum_rows([dbias_F], partials_1PF, accumulate)

"""SwiGLU, the activation of Llama's MLP. Each row of x is a gate, and the values that it scales.

    out = silu(gate) * up,  silu(gate) = gate * sigmoid(gate)

Gemma's GeGLU has GELU in place of SiLU. Backward needs only `x`, and writes the gradients of
both its halves. Memory limits both.

`silu_times` is the same for a gate and values that lie in two arrays, as in most PyTorch models.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, count_tiles, kernel
from kernels_triton.gelu import form, gelu_slope
from kernels_triton.gelu import gelu as gelu_of


@triton.jit
def _patch(
    N: tl.tensor, F: tl.constexpr, GAP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Places in the output and the gates. `GAP` is F if the values follow each gate, else 0."""
    ACROSS: tl.constexpr = (F + COLUMNS - 1) // COLUMNS
    rows = ((tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return rows * F + columns, rows * (F + GAP) + columns, (rows < N) & (columns < F)


@kernel
def _swiglu_forward(
    out: tl.tensor, gates: tl.tensor, ups: tl.tensor, N: tl.tensor,
    F: tl.constexpr, GAP: tl.constexpr, GELU: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    at, at_gate, mask = _patch(N, F, GAP, ROWS, COLUMNS)
    gate = tl.load(gates + at_gate, mask).to(tl.float32)
    up = tl.load(ups + at_gate + GAP, mask).to(tl.float32)
    opened = gate * tl.sigmoid(gate) if GELU is None else gelu_of(gate, GELU)
    tl.store(out + at, opened * up, mask)


@kernel
def _swiglu_backward(
    dgates: tl.tensor, dups: tl.tensor, dout: tl.tensor, gates: tl.tensor, ups: tl.tensor,
    N: tl.tensor, F: tl.constexpr, GAP: tl.constexpr, GELU: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    at, at_gate, mask = _patch(N, F, GAP, ROWS, COLUMNS)
    gate = tl.load(gates + at_gate, mask).to(tl.float32)
    up = tl.load(ups + at_gate + GAP, mask).to(tl.float32)
    dy = tl.load(dout + at, mask).to(tl.float32)

    if GELU is None:
        sigmoid = tl.sigmoid(gate)
        dgate, dup = dy * up * sigmoid * (1 + gate * (1 - sigmoid)), dy * gate * sigmoid
    else:
        dgate, dup = dy * up * gelu_slope(gate, GELU), dy * gelu_of(gate, GELU)
    tl.store(dgates + at_gate, dgate, mask)
    tl.store(dups + at_gate + GAP, dup, mask)


def _launch(
    function: Any, tile_name: str, sizes: Sizes, *tensors: Tensor, gap: int, gelu: str | None = None
) -> None:
    N, F, tile = sizes["N"], sizes["F"], tiles.choose(tile_name)
    gelu_form = None if gelu is None else form(tensors[0].dtype, gelu == "erf")
    function[(count_tiles(tile, N, F),)](*tensors, N, F, gap, gelu_form, **tile)


def swiglu_forward(out_NF: Tensor, x_N2F: Tensor, *, gelu: str | None = None) -> None:
    """Overwrite `out_NF` with silu(x[:, 0]) * x[:, 1]. `gelu` names a form to use for the gate."""
    sizes = Sizes().check(x_N2F.dtype, out_NF=out_NF, x_N2F=x_N2F)
    _launch(
        _swiglu_forward, "swiglu_forward", sizes, out_NF, x_N2F, x_N2F, gap=sizes["F"], gelu=gelu
    )


def swiglu_backward(
    dx_N2F: Tensor, dout_NF: Tensor, x_N2F: Tensor, *, gelu: str | None = None
) -> None:
    """Overwrite `dx_N2F` with the gradients of the gate and of the values."""
    sizes = Sizes().check(x_N2F.dtype, dx_N2F=dx_N2F, dout_NF=dout_NF, x_N2F=x_N2F)
    tensors = dx_N2F, dx_N2F, dout_NF, x_N2F, x_N2F
    _launch(_swiglu_backward, "swiglu_backward", sizes, *tensors, gap=sizes["F"], gelu=gelu)


def silu_times_forward(out_NF: Tensor, gate_NF: Tensor, up_NF: Tensor) -> None:
    """Overwrite `out_NF` with silu(gate) * up."""
    sizes = Sizes().check(gate_NF.dtype, out_NF=out_NF, gate_NF=gate_NF, up_NF=up_NF)
    _launch(_swiglu_forward, "swiglu_forward", sizes, out_NF, gate_NF, up_NF, gap=0)


def silu_times_backward(
    dgate_NF: Tensor, dup_NF: Tensor, dout_NF: Tensor, gate_NF: Tensor, up_NF: Tensor
) -> None:
    """Overwrite `dgate_NF` and `dup_NF`."""
    tensors = dict(dgate_NF=dgate_NF, dup_NF=dup_NF, dout_NF=dout_NF, gate_NF=gate_NF, up_NF=up_NF)
    sizes = Sizes().check(gate_NF.dtype, **tensors)
    _launch(_swiglu_backward, "swiglu_backward", sizes, *tensors.values(), gap=0)

"""SwiGLU, the activation of Llama's MLP. Each row of x is a gate, and the values that it scales.

    out = silu(gate) * up,  silu(gate) = gate * sigmoid(gate)

Backward needs only `x`, and writes the gradients of both its halves. Memory limits both.
"""

import triton
import triton.language as tl
from torch import Tensor

from kernels_triton._support import tiles
from kernels_triton._support.launch import Sizes, kernel

__all__ = ["swiglu_backward", "swiglu_forward"]


@triton.jit
def _patch(N: tl.tensor, F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Where this program's patch lies in the output and in the gates, and its mask."""
    ACROSS: tl.constexpr = (F + COLUMNS - 1) // COLUMNS
    rows = ((tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    return rows * F + columns, rows * (2 * F) + columns, (rows < N) & (columns < F)


@kernel
def _swiglu_forward(
    out: tl.tensor, x: tl.tensor, N: tl.tensor,
    F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    at, at_gate, mask = _patch(N, F, ROWS, COLUMNS)
    gate = tl.load(x + at_gate, mask).to(tl.float32)
    up = tl.load(x + at_gate + F, mask).to(tl.float32)
    tl.store(out + at, gate * tl.sigmoid(gate) * up, mask)


@kernel
def _swiglu_backward(
    dx: tl.tensor, dout: tl.tensor, x: tl.tensor, N: tl.tensor,
    F: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    at, at_gate, mask = _patch(N, F, ROWS, COLUMNS)
    gate = tl.load(x + at_gate, mask).to(tl.float32)
    up = tl.load(x + at_gate + F, mask).to(tl.float32)
    dy = tl.load(dout + at, mask).to(tl.float32)

    # dgate = dout * up * sigmoid * (1 + gate * (1 - sigmoid))       dup = dout * silu
    sigmoid = tl.sigmoid(gate)
    tl.store(dx + at_gate, dy * up * sigmoid * (1 + gate * (1 - sigmoid)), mask)
    tl.store(dx + at_gate + F, dy * gate * sigmoid, mask)


def _grid(sizes: Sizes, tile: tiles.Tile) -> tuple[int]:
    return (triton.cdiv(sizes["N"], tile["ROWS"]) * triton.cdiv(sizes["F"], tile["COLUMNS"]),)


def swiglu_forward(out_NF: Tensor, x_N2F: Tensor) -> None:
    """Overwrite `out_NF` with silu(x[:, 0]) * x[:, 1]."""
    sizes = Sizes().check(x_N2F.dtype, out_NF=out_NF, x_N2F=x_N2F)
    tile = tiles.choose("swiglu_forward")
    _swiglu_forward[_grid(sizes, tile)](out_NF, x_N2F, sizes["N"], sizes["F"], **tile)


def swiglu_backward(dx_N2F: Tensor, dout_NF: Tensor, x_N2F: Tensor) -> None:
    """Overwrite `dx_N2F` with the gradients of the gate and of the values."""
    sizes = Sizes().check(x_N2F.dtype, dx_N2F=dx_N2F, dout_NF=dout_NF, x_N2F=x_N2F)
    tile = tiles.choose("swiglu_backward")
    _swiglu_backward[_grid(sizes, tile)](dx_N2F, dout_NF, x_N2F, sizes["N"], sizes["F"], **tile)

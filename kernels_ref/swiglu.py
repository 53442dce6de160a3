"""SwiGLU, the activation of Llama's MLP. Each row of x is a gate, and the values that it scales.

out = silu(gate) * up,  silu(gate) = gate * sigmoid(gate) = gate / (1 + exp(-gate))

Gemma's GeGLU has GELU in place of SiLU, in the form "tanh" or "erf".

`silu_times` is the same for a gate and values that lie in two arrays, as in most PyTorch models.
"""

import numpy as np

from kernels_ref._support.blocks import Array, over_rows
from kernels_ref.gelu import _gelu, _slope


def silu_times_forward(out_NF: Array, gate_NF: Array, up_NF: Array) -> None:
    """Overwrite `out_NF` with silu(gate) * up."""

    def block(rows: slice) -> None:
        gate = gate_NF[rows]
        out_NF[rows] = gate / (1 + np.exp(-gate)) * up_NF[rows]

    over_rows(block, out_NF)


def silu_times_backward(
    dgate_NF: Array, dup_NF: Array, dout_NF: Array, gate_NF: Array, up_NF: Array
) -> None:
    """Overwrite `dgate_NF` and `dup_NF`."""

    def block(rows: slice) -> None:
        gate, dout = gate_NF[rows], dout_NF[rows]
        sigmoid = 1 / (1 + np.exp(-gate))
        silu = gate * sigmoid
        dgate_NF[rows] = dout * up_NF[rows] * sigmoid * (1 + gate - silu)
        dup_NF[rows] = dout * silu

    over_rows(block, dout_NF)


def swiglu_forward(out_NF: Array, x_N2F: Array, *, gelu: str | None = None) -> None:
    """Overwrite `out_NF` with silu(x[:, 0]) * x[:, 1]. `gelu` names a form to use for the gate."""
    if gelu is None:
        silu_times_forward(out_NF, x_N2F[:, 0], x_N2F[:, 1])
        return

    def block(rows: slice) -> None:
        out_NF[rows] = _gelu(x_N2F[rows, 0], gelu == "erf") * x_N2F[rows, 1]

    over_rows(block, out_NF)


def swiglu_backward(
    dx_N2F: Array, dout_NF: Array, x_N2F: Array, *, gelu: str | None = None
) -> None:
    """Overwrite `dx_N2F` with the gradients of the gate and of the values."""
    if gelu is None:
        silu_times_backward(dx_N2F[:, 0], dx_N2F[:, 1], dout_NF, x_N2F[:, 0], x_N2F[:, 1])
        return

    def block(rows: slice) -> None:
        gate, up, dout = x_N2F[rows, 0], x_N2F[rows, 1], dout_NF[rows]
        dx_N2F[rows, 0] = dout * up * _slope(gate, gelu == "erf")
        dx_N2F[rows, 1] = dout * _gelu(gate, gelu == "erf")

    over_rows(block, dout_NF)

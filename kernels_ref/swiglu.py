"""SwiGLU, the activation of Llama's MLP. Each row of x is a gate, and the values that it scales.

out = silu(gate) * up,  silu(gate) = gate * sigmoid(gate) = gate / (1 + exp(-gate))

Gemma's GeGLU has GELU in place of SiLU, in the form "tanh" or "erf".

`silu_times` is the same for a gate and values that lie in two arrays, as in most PyTorch models.
"""

import numpy as np

from kernels_ref._support.blocks import Array, over_rows
from kernels_ref.gelu import _gelu, _slope


def _forward(out_NF: Array, gate_NF: Array, up_NF: Array, gelu: str | None) -> None:
    def block(rows: slice) -> None:
        gate = gate_NF[rows]
        opened = gate / (1 + np.exp(-gate)) if gelu is None else _gelu(gate, gelu == "erf")
        out_NF[rows] = opened * up_NF[rows]

    over_rows(block, out_NF)


def _backward(
    dgate_NF: Array, dup_NF: Array, dout_NF: Array, gate_NF: Array, up_NF: Array, gelu: str | None
) -> None:
    def block(rows: slice) -> None:
        gate, up, dout = gate_NF[rows], up_NF[rows], dout_NF[rows]
        if gelu is None:
            sigmoid = 1 / (1 + np.exp(-gate))
            silu = gate * sigmoid
            dgate_NF[rows] = dout * up * sigmoid * (1 + gate - silu)
            dup_NF[rows] = dout * silu
        else:
            dgate_NF[rows] = dout * up * _slope(gate, gelu == "erf")
            dup_NF[rows] = dout * _gelu(gate, gelu == "erf")

    over_rows(block, dout_NF)


def swiglu_forward(out_NF: Array, x_N2F: Array, *, gelu: str | None = None) -> None:
    """Overwrite `out_NF` with silu(x[:, 0]) * x[:, 1]. `gelu` names a form to use for the gate."""
    _forward(out_NF, x_N2F[:, 0], x_N2F[:, 1], gelu)


def swiglu_backward(
    dx_N2F: Array, dout_NF: Array, x_N2F: Array, *, gelu: str | None = None
) -> None:
    """Overwrite `dx_N2F` with the gradients of the gate and of the values."""
    _backward(dx_N2F[:, 0], dx_N2F[:, 1], dout_NF, x_N2F[:, 0], x_N2F[:, 1], gelu)


def silu_times_forward(out_NF: Array, gate_NF: Array, up_NF: Array) -> None:
    """Overwrite `out_NF` with silu(gate) * up."""
    _forward(out_NF, gate_NF, up_NF, None)


def silu_times_backward(
    dgate_NF: Array, dup_NF: Array, dout_NF: Array, gate_NF: Array, up_NF: Array
) -> None:
    """Overwrite `dgate_NF` and `dup_NF`."""
    _backward(dgate_NF, dup_NF, dout_NF, gate_NF, up_NF, None)

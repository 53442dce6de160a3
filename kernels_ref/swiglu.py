"""SwiGLU, the activation of Llama's MLP. Each row of x is a gate, and the values that it scales.

out = silu(gate) * up,  silu(gate) = gate * sigmoid(gate) = gate / (1 + exp(-gate))
"""

import numpy as np

from kernels_ref._support.blocks import Array, over_rows

__all__ = ["swiglu_backward", "swiglu_forward"]


def _divisor(gate: Array) -> Array:
    """1 + exp(-gate), with one temporary."""
    divisor: Array = np.negative(gate)
    np.exp(divisor, out=divisor)
    divisor += 1
    return divisor


def swiglu_forward(out_NF: Array, x_N2F: Array) -> None:
    """Overwrite `out_NF` with silu(x[:, 0]) * x[:, 1]."""

    def block(rows: slice) -> None:
        gate, up = x_N2F[rows, 0], x_N2F[rows, 1]
        out = np.divide(gate, _divisor(gate), out=out_NF[rows])
        out *= up

    over_rows(block, x_N2F)


def swiglu_backward(dx_N2F: Array, dout_NF: Array, x_N2F: Array) -> None:
    """Overwrite `dx_N2F` with the gradients of the gate and of the values."""

    # dup = dout * silu       dgate = dout * up * sigmoid * (1 + gate - silu)
    def block(rows: slice) -> None:
        gate, up = x_N2F[rows, 0], x_N2F[rows, 1]
        divisor = _divisor(gate)
        slope = gate / divisor  # silu, so far
        np.multiply(dout_NF[rows], slope, out=dx_N2F[rows, 1])
        np.subtract(gate, slope, out=slope)
        slope += 1
        slope /= divisor
        slope *= up
        np.multiply(dout_NF[rows], slope, out=dx_N2F[rows, 0])

    over_rows(block, x_N2F)

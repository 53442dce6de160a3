"""Bias and GELU: by default in the tanh form that GPT-2 was trained with, or else z * Phi(z).

z = x + bias
out = z * (1 + tanh(u)) / 2 = z / (1 + exp(-2u)),  u = sqrt(2/pi) * (z + 0.044715 z^3)

The second form is computed: without AVX-512, NumPy's exp takes half the time of its tanh.
"""

import math

import numpy as np

from kernels_ref._support.blocks import Array, column_sums, over_rows, quietly, store_sum
from kernels_ref._support.normal import cumulative_and_density

_LINEAR = math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def _gate(z: Array) -> Array:
    """(1 + tanh(u)) / 2"""
    return np.asarray(1 / (1 + np.exp(z * (-2 * _LINEAR - 2 * _CUBIC * z**2))))


def _gelu(z: Array, erf: bool) -> Array:
    return np.asarray(z * (cumulative_and_density(z)[0] if erf else _gate(z)))


def _slope(z: Array, erf: bool) -> Array:
    if erf:
        cumulative, density = cumulative_and_density(z)
        return np.asarray(cumulative + z * density)
    gate, slope_of_2u = _gate(z), 2 * _LINEAR + 6 * _CUBIC * z**2
    return np.asarray(gate + z * gate * (1 - gate) * slope_of_2u)


def gelu_forward(out_NF: Array, x_NF: Array, bias_F: Array | None, *, erf: bool = False) -> None:
    """Overwrite `out_NF` with gelu(x + bias)."""

    def block(rows: slice) -> None:
        z = x_NF[rows] if bias_F is None else x_NF[rows] + bias_F
        out_NF[rows] = _gelu(z, erf)

    over_rows(block, x_NF)


@quietly()
def gelu_backward(
    grad_NF: Array, dbias_F: Array | None, x_NF: Array, bias_F: Array | None,
    *, accumulate: bool, erf: bool = False,
) -> None:  # fmt: skip
    """Turn `grad_NF` from the output's gradient into x's. Overwrite or add to `dbias_F`."""

    def block(rows: slice) -> Array | None:
        z = x_NF[rows] if bias_F is None else x_NF[rows] + bias_F
        grad_NF[rows] *= _slope(z, erf)
        return None if dbias_F is None else column_sums(grad_NF[rows])

    store_sum(dbias_F, over_rows(block, x_NF), accumulate)

"""Plain matrix products. Weights are (outputs, inputs), as in PyTorch.

Most go to the tiles of `_support/product.py`. For the few rows of decoding, memory is the limit and
copying the weights would not pay, so they take dot products with the weights where those lie.
"""

import platform
import sys

import numpy as np

import kernels_ref
from kernels_cpu._support.product import product
from kernels_cpu._support.threads import Array, kernel, nothing, tasks
from kernels_cpu._support.vectors import LANES, full, if_less, lane_numbers, lane_sum, load, store

# Apple's BLAS has the chip's matrix unit, which no compiler can reach.
_BLAS_IS_FASTER = sys.platform == "darwin" and platform.machine() == "arm64"
FEW_ROWS = 8
_OUTPUTS_IN_A_TASK = 64


def is_left_to_blas(x: Array) -> bool:
    return _BLAS_IS_FASTER and x.dtype == np.float32


@kernel
def _dot_products(worker: int, out_NF: Array, x_NC: Array, weight_FC: Array, bias_F: Array) -> None:
    (N, C), F = x_NC.shape, len(weight_FC)
    for task in tasks(worker, -(-F // _OUTPUTS_IN_A_TASK)):
        for f in range(task * _OUTPUTS_IN_A_TASK, min((task + 1) * _OUTPUTS_IN_A_TASK, F), LANES):
            for n in range(N):
                outputs = load(bias_F, f) if len(bias_F) else full(0.0)
                for i in range(0, min(LANES, F - f), 2):  # two outputs share each load of x
                    first, second = weight_FC[f + i], weight_FC[min(f + i + 1, F - 1)]
                    sums, more_sums = full(0.0), full(0.0)
                    for c in range(0, C, LANES):
                        x = load(x_NC[n], c)
                        sums += x * load(first, c)
                        more_sums += x * load(second, c)
                    outputs += if_less(lane_numbers() - i, 1, lane_sum(sums), 0.0)
                    outputs += if_less(lane_numbers() - (i + 1), 1, lane_sum(more_sums), 0.0)
                store(out_NF[n], f, outputs)


def linear_forward(
    out_NF: Array, x_NC: Array, weight_FC: Array, bias_F: Array | None = None, *, scale: float = 1.0
) -> None:
    """Overwrite `out_NF` with scale * x @ weight.T + bias. It may be fp32 for any x."""
    if is_left_to_blas(x_NC):
        kernels_ref.linear_forward(out_NF, x_NC, weight_FC, bias_F, scale=scale)
    elif (
        len(x_NC) <= FEW_ROWS
        and scale == 1
        and x_NC.strides[1] == weight_FC.strides[1] == x_NC.itemsize
    ):
        _dot_products(out_NF, x_NC, weight_FC, nothing(x_NC.dtype) if bias_F is None else bias_F)
    else:
        product(out_NF[None], x_NC[None], weight_FC.T[None], scale=scale, bias_N=bias_F)


def linear_add(out_NF: Array, x_NC: Array, weight_FC: Array) -> None:
    """Add x @ weight.T to `out_NF`."""
    if is_left_to_blas(x_NC):
        kernels_ref.linear_add(out_NF, x_NC, weight_FC)
    else:
        product(out_NF[None], x_NC[None], weight_FC.T[None], beta=1.0)


def linear_backward_input(dx_NC: Array, dout_NF: Array, weight_FC: Array) -> None:
    """Overwrite `dx_NC` with dout @ weight."""
    linear_forward(dx_NC, dout_NF, weight_FC.T)


def linear_backward_weight(
    dweight_FC: Array, dout_NF: Array, x_NC: Array, *, accumulate: bool
) -> None:
    """Overwrite, or add to, the fp32 `dweight_FC` with dout.T @ x."""
    if is_left_to_blas(x_NC):
        kernels_ref.linear_backward_weight(dweight_FC, dout_NF, x_NC, accumulate=accumulate)
    else:
        product(dweight_FC[None], dout_NF.T[None], x_NC[None], beta=float(accumulate))

"""Plain matrix products. Weights are (outputs, inputs), as in PyTorch.

Most go to the tiles of `_support/product.py`. For the few rows of decoding, memory is the limit and
copying the weights would not pay, so they take dot products with the weights where those lie.
"""

import platform
import sys

import numpy as np

import kernels_ref
from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.product import product
from kernels_cpu._support.threads import Array, kernel, nothing, tasks
from kernels_cpu._support.vectors import (
    LANES,
    Vector,
    full,
    if_less,
    lane_numbers,
    lane_sum,
    load,
    store,
)

# Apple's BLAS has the chip's matrix unit, which no compiler can reach.
_BLAS_IS_FASTER = sys.platform == "darwin" and platform.machine() == "arm64"
FEW_ROWS = 8


def is_left_to_blas(x: Array) -> bool:
    return _BLAS_IS_FASTER and x.dtype == np.float32


@inlined
def _add_in_lane(outputs: Vector, lane: int, products: Vector) -> Vector:
    return outputs + if_less(lane_numbers() - lane, 1, lane_sum(products), 0.0)


@kernel
def _dot_products(worker: int, out_NF: Array, x_NC: Array, weight_FC: Array, bias_F: Array) -> None:
    """It reads four rows at once, far apart. Memory serves such streams twice as fast as one."""
    (N, C), last = x_NC.shape, len(weight_FC) - 1
    for task in tasks(worker, last // (4 * LANES) + 1):
        f0 = task * 4 * LANES
        f1, f2, f3 = f0 + LANES, f0 + 2 * LANES, f0 + 3 * LANES
        for n in range(N):
            y0, y1, y2, y3 = load(bias_F, f0), load(bias_F, f1), load(bias_F, f2), load(bias_F, f3)
            for i in range(LANES):
                w0, w1 = weight_FC[min(f0 + i, last)], weight_FC[min(f1 + i, last)]
                w2, w3 = weight_FC[min(f2 + i, last)], weight_FC[min(f3 + i, last)]
                s0 = s1 = s2 = s3 = full(0.0)
                for c in range(0, C, LANES):
                    x = load(x_NC[n], c)
                    s0, s1 = s0 + x * load(w0, c), s1 + x * load(w1, c)
                    s2, s3 = s2 + x * load(w2, c), s3 + x * load(w3, c)
                y0, y1 = _add_in_lane(y0, i, s0), _add_in_lane(y1, i, s1)
                y2, y3 = _add_in_lane(y2, i, s2), _add_in_lane(y3, i, s3)
            for f, y in ((f0, y0), (f1, y1), (f2, y2), (f3, y3)):
                store(out_NF[n], f, y)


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

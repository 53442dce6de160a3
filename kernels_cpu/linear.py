"""Plain matrix products. Weights are (outputs, inputs), as in PyTorch.

Most go to the tiles of `_support/product.py`, or in training to those of `integer_product.py`. For
the few rows of decoding, memory is the limit and copying the weights would not pay, so they take
dot products with the weights where those lie.
"""

import platform
import sys
from typing import Any

import numpy as np

import kernels_ref
from kernels_cpu._support.compiler import inlined
from kernels_cpu._support.integer_product import integer_product, integers_for, layer_product
from kernels_cpu._support.rounding import Operand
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
    return _BLAS_IS_FASTER and x.dtype == np.float32 and not integers_for(*x.shape)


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
        layer_product(out_NF, x_NC, weight_FC.T, scale=scale, bias_N=bias_F)


def linear_add(out_NF: Array, x_NC: Array, weight_FC: Array) -> None:
    """Add x @ weight.T to `out_NF`."""
    if is_left_to_blas(x_NC):
        kernels_ref.linear_add(out_NF, x_NC, weight_FC)
    else:
        layer_product(out_NF, x_NC, weight_FC.T, beta=1.0)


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
        layer_product(dweight_FC, dout_NF.T, x_NC, beta=float(accumulate))


class FrozenWeight:
    """Takes the kernels' place for a weight that never changes, and spares its products work.

    With `memory` for forward and for backward, the weight is rounded only once for each. One that
    is stored in fewer bits is rounded straight from those. Products in floats go to `in_floats`.
    """

    def __init__(self, in_floats: Any, memory: list[Array | None]) -> None:
        self._in_floats, self._memory = in_floats, memory
        self._kept: dict[bool, Operand] = {}

    def _operand(self, weight: Any, integers: str, is_backward: bool) -> Operand:
        if is_backward in self._kept:
            return self._kept[is_backward]
        values_FC, groups_FG = (weight, None) if isinstance(weight, np.ndarray) else weight.codes()
        operand = Operand(values_FC.T if is_backward else values_FC, integers, groups_FG)
        if (memory := self._memory[is_backward]) is not None:
            operand.keep_in(memory)
            self._kept[is_backward] = operand
        return operand

    def linear_forward(self, out_NF: Array, x_NC: Array, weight: Any, bias_F: Array | None) -> None:
        if integers := integers_for(len(x_NC), *weight.shape):
            integer_product(out_NF, x_NC, self._operand(weight, integers, False), bias_N=bias_F)
        else:
            self._in_floats.linear_forward(out_NF, x_NC, weight, bias_F)

    def linear_backward_input(self, dx_NC: Array, dout_NF: Array, weight: Any) -> None:
        if integers := integers_for(len(dx_NC), *weight.shape):
            integer_product(dx_NC, dout_NF, self._operand(weight, integers, True))
        else:
            self._in_floats.linear_backward_input(dx_NC, dout_NF, weight)

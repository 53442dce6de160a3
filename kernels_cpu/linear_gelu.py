"""Matrix products with GELU as their epilogue, which saves passes over the widest activations."""

import math

import numpy as np

from kernels_cpu._support.integer_product import layer_product
from kernels_cpu._support.product import GELU, GELU_SLOPE
from kernels_cpu._support.rows import sum_rows
from kernels_cpu._support.threads import Array, scratch
from kernels_cpu._tiles.tile import SIDE
from kernels_cpu.gelu import gelu_backward, gelu_forward
from kernels_cpu.linear import FEW_ROWS, is_left_to_blas, linear_backward_input, linear_forward


def linear_gelu_forward(
    out_NF: Array, pre_NF: Array, x_NC: Array, weight_FC: Array, bias_F: Array | None,
    *, erf: bool = False,
) -> None:  # fmt: skip
    if len(x_NC) <= FEW_ROWS or is_left_to_blas(x_NC):
        linear_forward(pre_NF, x_NC, weight_FC)
        gelu_forward(out_NF, pre_NF, bias_F, erf=erf)
        return
    layer_product(out_NF, x_NC, weight_FC.T, pre_NF, epilogue=GELU, bias_N=bias_F, erf=erf)


def linear_gelu_backward(
    dpre_NF: Array, dbias_F: Array | None, dnext_NC: Array, next_weight_CF: Array,
    pre_NF: Array, bias_F: Array | None, *, accumulate: bool, erf: bool = False,
) -> None:  # fmt: skip
    if is_left_to_blas(pre_NF):
        linear_backward_input(dpre_NF, dnext_NC, next_weight_CF)
        gelu_backward(dpre_NF, dbias_F, pre_NF, bias_F, accumulate=accumulate, erf=erf)
        return
    N, F = pre_NF.shape
    partials_SF = scratch("partials", np.float32, math.ceil(N / SIDE), 0 if dbias_F is None else F)
    layer_product(
        dpre_NF, dnext_NC, next_weight_CF, pre_NF,
        epilogue=GELU_SLOPE, bias_N=bias_F, erf=erf, totals_SN=partials_SF,
    )  # fmt: skip
    sum_rows(dbias_F, partials_SF, accumulate)

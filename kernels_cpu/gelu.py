"""Bias and GELU on their own. `linear_gelu.py` fuses them with a product."""

from kernels_cpu._support.activations import gelu_and_slope
from kernels_cpu._support.rows import add_to, block_count, partial_sums, rows_of, sum_rows
from kernels_cpu._support.threads import Array, kernel, or_nothing, tasks
from kernels_cpu._support.vectors import LANES, load, store


@kernel
def _gelu_forward(worker: int, out_NF: Array, x_NF: Array, bias_F: Array, erf: bool) -> None:
    N, F = x_NF.shape
    for block in tasks(worker, block_count(N, F)):
        for n in rows_of(block, N, F):
            for f in range(0, F, LANES):
                z = load(x_NF[n], f) + load(bias_F, f) if len(bias_F) else load(x_NF[n], f)
                store(out_NF[n], f, gelu_and_slope(z, erf)[0])


@kernel
def _gelu_backward(
    worker: int, grad_NF: Array, dbiases_PF: Array, x_NF: Array, bias_F: Array, erf: bool
) -> None:
    N, F = x_NF.shape
    for block in tasks(worker, block_count(N, F)):
        rows = rows_of(block, N, F)
        for n in rows:
            for f in range(0, F, LANES):
                z = load(x_NF[n], f) + load(bias_F, f) if len(bias_F) else load(x_NF[n], f)
                dx = load(grad_NF[n], f) * gelu_and_slope(z, erf)[1]
                store(grad_NF[n], f, dx)
                add_to(dbiases_PF[block], f, dx, n == rows.start)


def gelu_forward(out_NF: Array, x_NF: Array, bias_F: Array | None, *, erf: bool = False) -> None:
    _gelu_forward(out_NF, x_NF, or_nothing(bias_F, x_NF.dtype), erf)


def gelu_backward(
    grad_NF: Array, dbias_F: Array | None, x_NF: Array, bias_F: Array | None,
    *, accumulate: bool, erf: bool = False,
) -> None:  # fmt: skip
    partials_PF = partial_sums("partials", x_NF, dbias_F)
    _gelu_backward(grad_NF, partials_PF, x_NF, or_nothing(bias_F, x_NF.dtype), erf)
    sum_rows(dbias_F, partials_PF, accumulate)

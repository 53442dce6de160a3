"""Plain matrix products, by the vendor's BLAS. Weights are (outputs, inputs), as in PyTorch.

Unlike our own kernels, BLAS also takes a transposed matrix, or some of the columns of one.
"""

import torch
from torch import Tensor

from kernels_triton._support import device
from kernels_triton._support.launch import Sizes, scratch

_WIDENED_ROWS = 4096  # of a weight at a time, where BLAS cannot write fp32 from 16-bit operands


def linear_forward(
    out_NF: Tensor,
    x_NC: Tensor,
    weight_FC: Tensor,
    bias_F: Tensor | None = None,
    *,
    scale: float = 1.0,
) -> None:
    """Overwrite `out_NF` with scale * x @ weight.T + bias.

    With no bias and no scale, it may be fp32 for any x.
    """
    widens = out_NF.dtype == torch.float32 != x_NC.dtype and bias_F is None and scale == 1
    sizes = Sizes(allows_strides=True).check(torch.float32 if widens else x_NC.dtype, out_NF=out_NF)
    sizes.check(x_NC.dtype, x_NC=x_NC, weight_FC=weight_FC, bias_F=bias_F)
    if bias_F is not None:
        torch.addmm(bias_F, x_NC, weight_FC.t(), alpha=scale, out=out_NF)
    elif scale != 1:
        out_NF.addmm_(x_NC, weight_FC.t(), beta=0, alpha=scale)  # BLAS then never reads it
    elif not widens:
        torch.mm(x_NC, weight_FC.t(), out=out_NF)
    elif device.blas_widens(x_NC.device, x_NC.dtype):
        torch.mm(x_NC, weight_FC.t(), out_dtype=torch.float32, out=out_NF)
    else:
        for start in range(0, sizes["F"], _WIDENED_ROWS):
            rows = slice(start, start + _WIDENED_ROWS)
            out_NF[:, rows] = x_NC.float() @ weight_FC[rows].float().t()


def linear_add(out_NF: Tensor, x_NC: Tensor, weight_FC: Tensor) -> None:
    """Add x @ weight.T to `out_NF`. BLAS reads it while it multiplies, and rounds once."""
    Sizes(allows_strides=True).check(x_NC.dtype, out_NF=out_NF, x_NC=x_NC, weight_FC=weight_FC)
    out_NF.addmm_(x_NC, weight_FC.t())


def linear_backward_input(dx_NC: Tensor, dout_NF: Tensor, weight_FC: Tensor) -> None:
    """Overwrite `dx_NC` with dout @ weight."""
    Sizes(allows_strides=True).check(dx_NC.dtype, dx_NC=dx_NC, dout_NF=dout_NF, weight_FC=weight_FC)
    torch.mm(dout_NF, weight_FC, out=dx_NC)


def linear_backward_weight(
    dweight_FC: Tensor, dout_NF: Tensor, x_NC: Tensor, *, accumulate: bool
) -> None:
    """Overwrite, or add to, the fp32 `dweight_FC` with dout.T @ x."""
    sizes = Sizes(allows_strides=True).check(x_NC.dtype, dout_NF=dout_NF, x_NC=x_NC)
    sizes.check(torch.float32, dweight_FC=dweight_FC)
    left = dout_NF.t()
    if x_NC.dtype == torch.float32:
        torch.addmm(dweight_FC, left, x_NC, beta=int(accumulate), out=dweight_FC)
    elif not device.blas_widens(x_NC.device, x_NC.dtype):
        narrow_FC = scratch("weight gradient", *dweight_FC.shape, dtype=x_NC.dtype)
        torch.mm(left, x_NC, out=narrow_FC)
        (dweight_FC.add_ if accumulate else dweight_FC.copy_)(narrow_FC)
    elif accumulate:
        torch.addmm(dweight_FC, left, x_NC, out_dtype=torch.float32, out=dweight_FC)
    else:
        torch.mm(left, x_NC, out_dtype=torch.float32, out=dweight_FC)

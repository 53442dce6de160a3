"""Plain matrix products, by NumPy's BLAS. Weights are (outputs, inputs), as in PyTorch."""

import numpy as np

from kernels_ref._support.blocks import Array, quietly, spans

_PRODUCT_ELEMENTS = 1 << 21  # NumPy cannot add a product in place; this bounds the temporary


@quietly()
def linear_forward(
    out_NF: Array, x_NC: Array, weight_FC: Array, bias_F: Array | None = None, *, scale: float = 1.0
) -> None:
    """Overwrite `out_NF` with scale * x @ weight.T + bias."""
    np.matmul(x_NC, weight_FC.T, out=out_NF)
    if scale != 1:
        out_NF *= scale
    if bias_F is not None:
        out_NF += bias_F


@quietly()
def linear_add(out_NF: Array, x_NC: Array, weight_FC: Array) -> None:
    """Add x @ weight.T to `out_NF`."""
    out_NF += x_NC @ weight_FC.T


@quietly()
def linear_backward_input(dx_NC: Array, dout_NF: Array, weight_FC: Array) -> None:
    """Overwrite `dx_NC` with dout @ weight."""
    np.matmul(dout_NF, weight_FC, out=dx_NC)


@quietly()
def linear_backward_weight(
    dweight_FC: Array, dout_NF: Array, x_NC: Array, *, accumulate: bool
) -> None:
    """Overwrite, or add to, `dweight_FC` with dout.T @ x."""
    if not accumulate:
        np.matmul(dout_NF.T, x_NC, out=dweight_FC)
        return
    for rows in spans(len(dweight_FC), max(1, _PRODUCT_ELEMENTS // x_NC.shape[1])):
        dweight_FC[rows] += dout_NF.T[rows] @ x_NC

"""A matrix product and the GELU beside it, which a GPU can fuse."""

from kernels_ref._support.blocks import Array
from kernels_ref.gelu import gelu_backward, gelu_forward
from kernels_ref.linear import linear_backward_input, linear_forward


def linear_gelu_forward(
    out_NF: Array, pre_NF: Array, x_NC: Array, weight_FC: Array, bias_F: Array | None,
    *, erf: bool = False,
) -> None:  # fmt: skip
    """Overwrite `pre_NF` with x @ weight.T, and `out_NF` with gelu(pre + bias)."""
    linear_forward(pre_NF, x_NC, weight_FC)
    gelu_forward(out_NF, pre_NF, bias_F, erf=erf)


def linear_gelu_backward(
    dpre_NF: Array, dbias_F: Array | None, dnext_NC: Array, next_weight_CF: Array,
    pre_NF: Array, bias_F: Array | None, *, accumulate: bool, erf: bool = False,
) -> None:  # fmt: skip
    """Go back through the linear layer that follows a GELU, and through that GELU.

    Overwrites `dpre_NF`. `dbias_F` is overwritten, or added to if `accumulate`.
    """
    linear_backward_input(dpre_NF, dnext_NC, next_weight_CF)
    gelu_backward(dpre_NF, dbias_F, pre_NF, bias_F, accumulate=accumulate, erf=erf)

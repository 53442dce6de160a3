"""The head: a linear layer, its cross-entropy loss, and the way back through both."""

from kernels_ref._support.blocks import Array
from kernels_ref.classifier import cross_entropy
from kernels_ref.linear import linear_backward_input, linear_backward_weight, linear_forward


def linear_cross_entropy(
    losses_N: Array, dx_NC: Array, dweight_VC: Array, work_NV: Array,
    x_NC: Array, weight_VC: Array, targets_N: Array, loss_scale_1: Array,
    *, vocab_size: int, accumulate: bool, weights_N: Array | None = None,
) -> None:  # fmt: skip
    """Overwrite `losses_N`, as `cross_entropy` would for the logits x @ weight.T.

    The gradients are those of `loss_scale * sum(losses)`. `dx_NC` is overwritten, and so is
    `dweight_VC` unless `accumulate`. What `work_NV` holds afterwards is not promised.
    """
    linear_forward(work_NV, x_NC, weight_VC)
    cross_entropy(
        losses_N, work_NV, targets_N,
        vocab_size=vocab_size, loss_scale_1=loss_scale_1, weights_N=weights_N,
    )  # fmt: skip
    dlogits_NV = work_NV
    linear_backward_input(dx_NC, dlogits_NV, weight_VC)
    linear_backward_weight(dweight_VC, dlogits_NV, x_NC, accumulate=accumulate)

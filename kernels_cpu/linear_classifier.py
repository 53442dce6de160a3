"""The head: a linear layer, its cross-entropy loss, and the way back through both."""

from kernels_cpu._support.threads import Array
from kernels_cpu.classifier import cross_entropy
from kernels_cpu.linear import linear_backward_input, linear_backward_weight, linear_forward


def linear_cross_entropy(
    losses_N: Array, dx_NC: Array, dweight_VC: Array, work_NV: Array,
    x_NC: Array, weight_VC: Array, targets_N: Array, loss_scale_1: Array,
    *, vocab_size: int, accumulate: bool, weights_N: Array | None = None,
) -> None:  # fmt: skip
    linear_forward(work_NV, x_NC, weight_VC)
    cross_entropy(
        losses_N, work_NV, targets_N,
        vocab_size=vocab_size, loss_scale_1=loss_scale_1, weights_N=weights_N,
    )  # fmt: skip
    linear_backward_input(dx_NC, work_NV, weight_VC)
    linear_backward_weight(dweight_VC, work_NV, x_NC, accumulate=accumulate)

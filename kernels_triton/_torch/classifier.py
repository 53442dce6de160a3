"""Cross-entropy under autograd. Here an ignored target is -1.

`losses` starts from the logits. `linear_losses` includes the head's product, and holds the logits
of one chunk of rows at a time. If its loss is summed, the incoming gradient is one number, which
only scales the results. So forward computes the gradients while it has the logits, which saves
backward a product. Otherwise backward computes the logits again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kernels_triton._torch.registration import inner, save_inputs
from kernels_triton._torch.serving import Server, wide_type

# Each further chunk costs a pass over the weight's fp32 gradient, so chunks are large.
_CHUNK_BYTES = 1 << 29
_ALIGNMENT = 128  # of the vocabulary and of a chunk's rows: a GPU's products are far faster so
_WIDENED_ROWS = 1024  # of logits that are copied to fp32 at once


@inner
def checked_targets(targets_N: Tensor, classes: int, ignore_index: int) -> Tensor:
    """The targets as int32. One that is no class is refused, since the kernels would ignore it."""
    targets_N = targets_N.long()
    ignored_N = targets_N == ignore_index
    fine_N = ignored_N | ((targets_N >= 0) & (targets_N < classes))
    problem = f"is neither one of the {classes} classes nor the ignore_index, {ignore_index}"
    if not targets_N.is_cpu:  # reading the answer would stall the GPU
        torch._assert_async(fine_N.all(), f"a target {problem}")
    elif not fine_N.all():
        raise IndexError(f"target {int(targets_N[~fine_N][0])} {problem}")
    return targets_N.masked_fill(ignored_N, -1).int().contiguous()


@checked_targets.register_fake
def _(targets_N: Tensor, classes: int, ignore_index: int) -> Tensor:
    return targets_N.new_empty(targets_N.shape, dtype=torch.int32)


@inner
def losses(logits_NV: Tensor, targets_N: Tensor) -> Tensor:
    (N, V), kernels = logits_NV.shape, Server(logits_NV)
    losses_N = kernels.empty(N, wide=True)
    kernels.cross_entropy(losses_N, kernels.take(logits_NV), targets_N, vocab_size=V)
    return losses_N


@losses.register_fake
def _(logits_NV: Tensor, targets_N: Tensor) -> Tensor:
    return logits_NV.new_empty(targets_N.shape, dtype=wide_type(logits_NV.dtype))


@inner
def losses_backward(dlosses_N: Tensor, logits_NV: Tensor, targets_N: Tensor) -> Tensor:
    (N, V), kernels = logits_NV.shape, Server(logits_NV)
    dlogits_NV = kernels.empty(N, V)
    kernels.cross_entropy_backward(
        dlogits_NV, kernels.take(dlosses_N, wide=True), kernels.take(logits_NV), targets_N,
        vocab_size=V,
    )  # fmt: skip
    return dlogits_NV.to(logits_NV.dtype)


@losses_backward.register_fake
def _(dlosses_N: Tensor, logits_NV: Tensor, targets_N: Tensor) -> Tensor:
    return logits_NV.new_empty(logits_NV.shape)


losses.register_autograd(
    lambda ctx, dlosses_N: (losses_backward(dlosses_N, *ctx.saved_tensors), None),
    setup_context=save_inputs,
)


def _lift(dtype: torch.dtype) -> float:
    """The scale of gradients made in forward, to keep a flat softmax clear of subnormals."""
    return 128.0 if dtype == torch.float16 else 1.0


def _empty_gradients(
    x_NC: Tensor, weight_VC: Tensor, with_dx: bool, with_dweight: bool
) -> tuple[Tensor, Tensor]:
    """Allocate dx and dweight. An operator cannot return None, so an unwanted one is empty."""
    dweight_VC = x_NC.new_empty(weight_VC.shape if with_dweight else 0, dtype=wide_type(x_NC.dtype))
    return x_NC.new_empty(x_NC.shape if with_dx else 0), dweight_VC


def _weight_gradient(
    kernels: Server, dweight_VC: Tensor, dlogits_NV: Tensor, x_NC: Tensor, accumulate: bool
) -> None:
    """dweight = dlogits.T @ x, never summed in fp16: it is scaled up, and not yet averaged."""
    wide = kernels.sums_in_fp16
    size = _WIDENED_ROWS if wide else len(x_NC)
    for start in range(0, len(x_NC), size):
        operands = (kernels.take(x[start : start + size], wide=wide) for x in (dlogits_NV, x_NC))
        kernels.linear_backward_weight(dweight_VC, *operands, accumulate=accumulate or start > 0)


def _in_chunks(
    x_NC: Tensor, weight_VC: Tensor, targets_N: Tensor, dlosses_N: Tensor | None,
    with_dx: bool, with_dweight: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The losses, and the gradients of their lifted sum; or given `dlosses_N`, only gradients."""
    kernels, dtype, N, V = Server(x_NC), x_NC.dtype, len(x_NC), len(weight_VC)
    x_NC, weight_VC = kernels.take(x_NC), kernels.take(weight_VC)
    losses_N = kernels.empty(N, wide=True)
    if kernels.on_triton and V % _ALIGNMENT:
        weight_VC = functional.pad(weight_VC, (0, 0, 0, -V % _ALIGNMENT))
    dx_NC, dweight_VC = _empty_gradients(x_NC, weight_VC, with_dx, with_dweight)
    lift_1 = kernels.scalar(_lift(dtype)) if with_dx or with_dweight else None
    size = max(_CHUNK_BYTES // (len(weight_VC) * x_NC.itemsize * _ALIGNMENT), 1) * _ALIGNMENT
    room_NV = kernels.empty(min(size, N), len(weight_VC))
    if not N:
        dweight_VC.zero_()
    for start in range(0, N, size):
        rows, logits_NV = slice(start, start + size), room_NV[: N - start]
        kernels.linear_forward(logits_NV, x_NC[rows], weight_VC)
        if dlosses_N is None:
            kernels.cross_entropy(
                losses_N[rows], logits_NV, targets_N[rows], vocab_size=V, loss_scale_1=lift_1
            )
        else:
            upstream_N = kernels.take(dlosses_N[rows], wide=True)
            kernels.cross_entropy_backward(
                logits_NV, upstream_N, logits_NV, targets_N[rows], vocab_size=V
            )
        if with_dx:
            kernels.linear_backward_input(dx_NC[rows], logits_NV, weight_VC)
        if with_dweight:
            _weight_gradient(kernels, dweight_VC, logits_NV, x_NC[rows], accumulate=start > 0)
    return losses_N, dx_NC.to(dtype), dweight_VC[:V]


@inner
def linear_losses(
    x_NC: Tensor, weight_VC: Tensor, targets_N: Tensor, summed: bool,
    with_dx: bool, with_dweight: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The losses or their sum; and only for a sum, the gradients that backward will want."""
    losses_N, *gradients = _in_chunks(x_NC, weight_VC, targets_N, None, with_dx, with_dweight)
    return losses_N.sum() if summed else losses_N, gradients[0], gradients[1]


@linear_losses.register_fake
def _(
    x_NC: Tensor, weight_VC: Tensor, targets_N: Tensor, summed: bool, *wanted: bool
) -> tuple[Tensor, Tensor, Tensor]:
    loss = x_NC.new_empty(() if summed else targets_N.shape, dtype=wide_type(x_NC.dtype))
    return loss, *_empty_gradients(x_NC, weight_VC, *wanted)


@inner
def linear_losses_backward(
    dlosses_N: Tensor, x_NC: Tensor, weight_VC: Tensor, targets_N: Tensor,
    with_dx: bool, with_dweight: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return _in_chunks(x_NC, weight_VC, targets_N, dlosses_N, with_dx, with_dweight)[1:]


@linear_losses_backward.register_fake
def _(
    dlosses_N: Tensor, x_NC: Tensor, weight_VC: Tensor, targets_N: Tensor, *wanted: bool
) -> tuple[Tensor, Tensor]:
    return _empty_gradients(x_NC, weight_VC, *wanted)


def _save_for_linear_losses(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[1:])
    ctx.made = inputs[4:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _linear_losses_gradients(ctx: Any, dloss: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if dloss is None:
        return (None,) * 6
    x_NC, weight_VC, targets_N, *gradients = ctx.saved_tensors
    wanted = tuple(ctx.needs_input_grad[:2])
    # Under create_graph the stored gradients would pass for constants; the operator refuses.
    if wanted == ctx.made and not torch.is_grad_enabled():
        factor_1 = dloss.reshape(1) / _lift(x_NC.dtype)  # with an axis, it widens the product
        gradients = [gradient * factor_1 for gradient in gradients]
    else:
        dlosses_N = dloss.expand(targets_N.shape)
        gradients = linear_losses_backward(dlosses_N, x_NC, weight_VC, targets_N, *wanted)
    return *(g if want else None for g, want in zip(gradients, wanted, strict=True)), *[None] * 4


linear_losses.register_autograd(_linear_losses_gradients, setup_context=_save_for_linear_losses)

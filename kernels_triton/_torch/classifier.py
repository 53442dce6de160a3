"""The classifier's launchers under autograd. Here an ignored target is -1."""

from typing import Any

import torch
from torch import Tensor

from kernels_triton._torch.registration import inner
from kernels_triton._torch.serving import Server, wide_type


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


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, dlosses_N: Tensor) -> tuple[Tensor, None]:
    return losses_backward(dlosses_N, *ctx.saved_tensors), None


losses.register_autograd(_backward, setup_context=_save)

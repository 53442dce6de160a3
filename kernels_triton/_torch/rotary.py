"""The rotation's launcher under autograd. Its backward is the rotation the other way."""

from typing import Any

import torch
from torch import Tensor

from kernels_triton._torch.registration import inner
from kernels_triton._torch.serving import Server


@inner
def rotated(x_BTHD: Tensor, turns_2SR: Tensor, backward: bool) -> Tensor:
    """A rotated copy of x. The table has a line for each time, or for each time of each row."""
    kernels, (B, T) = Server(x_BTHD), x_BTHD.shape[:2]
    out_BTHD, positions_BT = kernels.empty(*x_BTHD.shape).copy_(x_BTHD), None
    if turns_2SR.shape[1] != T:
        positions_BT = torch.arange(B * T, dtype=torch.int32, device=x_BTHD.device).view(B, T)
    turns = kernels.take(turns_2SR, wide=True)
    kernels.rotate_heads(out_BTHD, turns, backward=backward, positions_BT=positions_BT)
    return out_BTHD.to(x_BTHD.dtype)


@rotated.register_fake
def _(x_BTHD: Tensor, *_: Any) -> Tensor:
    return x_BTHD.new_empty(x_BTHD.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.is_backward = inputs[2]


def _backward(ctx: Any, dout_BTHD: Tensor) -> tuple[Tensor | None, ...]:
    return rotated(dout_BTHD, *ctx.saved_tensors, not ctx.is_backward), None, None


rotated.register_autograd(_backward, setup_context=_save)

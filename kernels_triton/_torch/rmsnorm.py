"""RMSNorm under autograd. Its launchers are the layer norm's, with no mean and no bias."""

from typing import Any

from torch import Tensor

from kernels_triton._torch.registration import inner
from kernels_triton._torch.serving import Server, wide_type


@inner
def rmsnorm(x_NC: Tensor, weight_C: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The output, and the reciprocal of each row's root mean square."""
    kernels = Server(x_NC)
    out_NC, rstd_N = kernels.empty(*x_NC.shape), kernels.empty(len(x_NC), wide=True)
    if x_NC.numel():
        x, weight = kernels.take(x_NC), kernels.take(weight_C, wide=True)
        kernels.layernorm_forward(out_NC, None, rstd_N, x, weight, None, eps=eps)
    return out_NC.to(x_NC.dtype), rstd_N


@rmsnorm.register_fake
def _(x_NC: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x_NC.new_empty(x_NC.shape), x_NC.new_empty(x_NC.shape[0], dtype=wide_type(x_NC.dtype))


@inner
def rmsnorm_backward(
    dout_NC: Tensor, x_NC: Tensor, weight_C: Tensor, rstd_N: Tensor
) -> tuple[Tensor, Tensor]:
    kernels = Server(x_NC)
    dx_NC, dweight_C = kernels.empty(*x_NC.shape), kernels.empty(len(weight_C), wide=True)
    if not x_NC.numel():
        return dx_NC.to(x_NC.dtype), dweight_C.zero_()
    kernels.layernorm_backward(
        dx_NC, dweight_C, None, kernels.take(dout_NC), kernels.take(x_NC), None,
        kernels.take(rstd_N, wide=True), kernels.take(weight_C, wide=True),
        add_to_stream=False, accumulate=False,
    )  # fmt: skip
    return dx_NC.to(x_NC.dtype), dweight_C


@rmsnorm_backward.register_fake
def _(dout_NC: Tensor, x_NC: Tensor, weight_C: Tensor, rstd_N: Tensor) -> tuple[Tensor, Tensor]:
    return x_NC.new_empty(x_NC.shape), rstd_N.new_empty(weight_C.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, dout_NC: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *rmsnorm_backward(dout_NC, *ctx.saved_tensors), None


rmsnorm.register_autograd(_backward, setup_context=_save)

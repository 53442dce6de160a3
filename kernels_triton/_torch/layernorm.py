"""LayerNorm and RMSNorm under autograd. RMSNorm has the same launchers, with no mean or bias."""

from typing import Any

from torch import Tensor

from kernels_triton._torch.registration import inner
from kernels_triton._torch.serving import Server, wide_type

_Two = tuple[Tensor, Tensor]
_Three = tuple[Tensor, Tensor, Tensor]


@inner
def layernorm(x_NC: Tensor, weight_C: Tensor, bias_C: Tensor, eps: float) -> _Three:
    """The output, and each row's mean and reciprocal deviation."""
    kernels = Server(x_NC)
    out_NC = kernels.empty(*x_NC.shape)
    mean_N, rstd_N = (kernels.empty(len(x_NC), wide=True) for _ in range(2))
    kernels.layernorm_forward(
        out_NC, mean_N, rstd_N, kernels.take(x_NC),
        kernels.take(weight_C, wide=True), kernels.take(bias_C, wide=True), eps=eps,
    )  # fmt: skip
    return out_NC.to(x_NC.dtype), mean_N, rstd_N


@layernorm.register_fake
def _(x_NC: Tensor, *_: Any) -> _Three:
    mean_N = x_NC.new_empty(x_NC.shape[0], dtype=wide_type(x_NC.dtype))
    return x_NC.new_empty(x_NC.shape), mean_N, mean_N.new_empty(mean_N.shape)


@inner
def layernorm_backward(
    dout_NC: Tensor, x_NC: Tensor, weight_C: Tensor, mean_N: Tensor, rstd_N: Tensor
) -> _Three:
    """The gradients of x, weight and bias. The last two are wide, and autograd narrows them."""
    kernels = Server(x_NC)
    dx_NC = kernels.empty(*x_NC.shape)
    dweight_C, dbias_C = (kernels.empty(len(weight_C), wide=True) for _ in range(2))
    if not x_NC.numel():
        return dx_NC.to(x_NC.dtype), dweight_C.zero_(), dbias_C.zero_()
    kernels.layernorm_backward(
        dx_NC, dweight_C, dbias_C, kernels.take(dout_NC), kernels.take(x_NC),
        *(kernels.take(vector, wide=True) for vector in (mean_N, rstd_N, weight_C)),
        add_to_stream=False, accumulate=False,
    )  # fmt: skip
    return dx_NC.to(x_NC.dtype), dweight_C, dbias_C


@layernorm_backward.register_fake
def _(dout_NC: Tensor, x_NC: Tensor, weight_C: Tensor, mean_N: Tensor, rstd_N: Tensor) -> _Three:
    dweight_C, dbias_C = (mean_N.new_empty(weight_C.shape) for _ in range(2))
    return x_NC.new_empty(x_NC.shape), dweight_C, dbias_C


@inner
def rmsnorm(x_NC: Tensor, weight_C: Tensor, eps: float) -> _Two:
    """The output, and the reciprocal of each row's root mean square."""
    kernels = Server(x_NC)
    out_NC, rstd_N = kernels.empty(*x_NC.shape), kernels.empty(len(x_NC), wide=True)
    x, weight = kernels.take(x_NC), kernels.take(weight_C, wide=True)
    kernels.layernorm_forward(out_NC, None, rstd_N, x, weight, None, eps=eps)
    return out_NC.to(x_NC.dtype), rstd_N


@rmsnorm.register_fake
def _(x_NC: Tensor, *_: Any) -> _Two:
    return x_NC.new_empty(x_NC.shape), x_NC.new_empty(x_NC.shape[0], dtype=wide_type(x_NC.dtype))


@inner
def rmsnorm_backward(dout_NC: Tensor, x_NC: Tensor, weight_C: Tensor, rstd_N: Tensor) -> _Two:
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
def _(dout_NC: Tensor, x_NC: Tensor, weight_C: Tensor, rstd_N: Tensor) -> _Two:
    return x_NC.new_empty(x_NC.shape), rstd_N.new_empty(weight_C.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: _Two | _Three) -> None:
    """Both norms keep x, the weight and the rows' statistics."""
    ctx.save_for_backward(*inputs[:2], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _layernorm_gradients(ctx: Any, dout_NC: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if dout_NC is None:
        return None, None, None, None
    return *layernorm_backward(dout_NC, *ctx.saved_tensors), None


def _rmsnorm_gradients(ctx: Any, dout_NC: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dout_NC is None:
        return None, None, None
    return *rmsnorm_backward(dout_NC, *ctx.saved_tensors), None


layernorm.register_autograd(_layernorm_gradients, setup_context=_save)
rmsnorm.register_autograd(_rmsnorm_gradients, setup_context=_save)

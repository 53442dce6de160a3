"""The launchers of SwiGLU and GELU under autograd, on tensors of any shape."""

from typing import Any

import torch
from torch import Tensor

from kernels_triton._torch.registration import inner, save_inputs
from kernels_triton._torch.serving import Server


def _as_rows(*tensors: Tensor) -> list[Tensor]:
    return [torch.atleast_2d(x).flatten(0, -2) for x in tensors]


def _like(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@inner
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    kernels = Server(gate)
    out = kernels.empty(*gate.shape)
    kernels.silu_times_forward(*_as_rows(out, kernels.take(gate), kernels.take(up)))
    return out.to(gate.dtype)


@inner
def swiglu_backward(dout: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    kernels = Server(gate)
    dgate, dup = kernels.empty(*gate.shape), kernels.empty(*gate.shape)
    kernels.silu_times_backward(*_as_rows(dgate, dup, *map(kernels.take, (dout, gate, up))))
    return dgate.to(gate.dtype), dup.to(gate.dtype)


swiglu.register_fake(_like)
swiglu_backward.register_fake(lambda dout, gate, up: (_like(gate), _like(up)))
swiglu.register_autograd(
    lambda ctx, dout: swiglu_backward(dout, *ctx.saved_tensors), setup_context=save_inputs
)


@inner
def gelu(x: Tensor, erf: bool) -> Tensor:
    kernels = Server(x)
    out = kernels.empty(*x.shape)
    kernels.gelu_forward(*_as_rows(out, kernels.take(x)), None, erf=erf)
    return out.to(x.dtype)


@inner
def gelu_backward(dout: Tensor, x: Tensor, erf: bool) -> Tensor:
    kernels = Server(x)
    grad = kernels.empty(*x.shape).copy_(dout)  # the kernel works in place
    grad_NF, x_NF = _as_rows(grad, kernels.take(x))
    kernels.gelu_backward(grad_NF, None, x_NF, None, accumulate=False, erf=erf)
    return grad.to(x.dtype)


def _save_for_gelu(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.erf = inputs[1]


gelu.register_fake(_like)
gelu_backward.register_fake(_like)
gelu.register_autograd(
    lambda ctx, dout: (gelu_backward(dout, *ctx.saved_tensors, ctx.erf), None),
    setup_context=_save_for_gelu,
)

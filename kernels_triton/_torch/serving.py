"""Which kernels serve a tensor. This is the one module here that imports the twins."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

import kernels_ref
import kernels_triton

if kernels_triton._HAS_TRITON:
    from kernels_triton._support import device, launch

_INTERPRETED = kernels_triton._HAS_TRITON and device.INTERPRETED
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """The type of statistics, losses and moments for tensors of this type."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def require_served(**tensors: Tensor | None) -> None:
    """Check that the tensors are on one device, and that the kernels take it and their types."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    first, where = next((name, tensor.device) for name, tensor in given.items())
    if where.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{first} is on {where}; the kernels run on NVIDIA and AMD GPUs and CPUs")
    for name, tensor in given.items():
        if tensor.device != where:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {where}")
        if tensor.dtype not in _FLOATS or (tensor.is_cuda and tensor.dtype == torch.float64):
            raise TypeError(
                f"{name} is {tensor.dtype}; the kernels take bf16, fp16 and fp32, and on a CPU fp64"
            )
        if forward_ad.unpack_dual(tensor).tangent is not None:  # PyTorch would take it for 0
            raise NotImplementedError(f"{name} has a tangent; the kernels have no forward-mode AD")


def _as_array(value: Any) -> Any:
    """A NumPy view of a tensor. `Tensor.numpy` would keep FSDP from resizing its storage."""
    if not isinstance(value, Tensor):
        return value
    if not value.data_ptr():  # empty; or with no memory behind it, which torch then refuses
        return value.detach().numpy()
    interface = {
        "version": 3,
        "data": (value.data_ptr(), False),  # not read-only
        "typestr": np.dtype(str(value.dtype).removeprefix("torch.")).str,
        "shape": tuple(value.shape),
        "strides": tuple(stride * value.itemsize for stride in value.stride()),
    }
    return np.asarray(SimpleNamespace(owner=value, __array_interface__=interface))


class Server:
    """The kernels for tensors of the device and type of `like`, as methods that take tensors.

    The twins serve a CPU, in fp32 or fp64, unless Triton's interpreter has been asked for.
    Kernels refuse empty tensors, so a call with one does nothing.
    """

    def __init__(self, like: Tensor) -> None:
        self.device, self.wide = like.device, wide_type(like.dtype)
        self.on_triton = not like.is_cpu or (_INTERPRETED and like.dtype != torch.float64)
        self.dtype = like.dtype if self.on_triton else self.wide

    @property
    def sums_in_fp16(self) -> bool:
        """Whether a weight's gradient passes through fp16 on its way to fp32."""
        return self.dtype == torch.float16 and not device.blas_widens(self.device, self.dtype)

    def take(self, tensor: Tensor, *, wide: bool = False) -> Tensor:
        """The tensor, contiguous and in the kernels' type. It may be no copy, so only read it."""
        return tensor.detach().to(self.wide if wide else self.dtype).contiguous()

    def empty(self, *shape: int, wide: bool = False) -> Tensor:
        return torch.empty(shape, dtype=self.wide if wide else self.dtype, device=self.device)

    def scalar(self, value: float) -> Tensor:
        """A tensor of one number, filled on the device, since a copy would make the host wait."""
        return self.empty(1, wide=True).fill_(value)

    def __getattr__(self, name: str) -> Callable[..., None]:
        def call(*args: Tensor | None, **kwargs: Any) -> None:
            if any(x is not None and x.numel() == 0 for x in args):
                return
            if self.on_triton:
                # Triton launches on the current GPU, so that must be the output's.
                with torch.cuda.device_of(args[0]), launch.fresh_scratch():
                    getattr(kernels_triton, name)(*args, **kwargs)
            else:
                options = {key: _as_array(value) for key, value in kwargs.items()}
                getattr(kernels_ref, name)(*map(_as_array, args), **options)

        return call
